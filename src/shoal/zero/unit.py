"""Units: parameters that share flat buffers and are exchanged together."""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.geometry import Bounds, boxes, sliced_layout, whole_layout, within
from shoal.structure import Record


@dataclass(eq=False)
class Slot:
    """A parameter's place in its unit."""

    record: Record
    unit: "Unit" = field(repr=False)
    index: int  # among all the slots of the model
    offset: int
    version: int = 0  # the parameter's version counter after the last change that Shoal knows of
    changes: int = 0  # how often its values have changed

    def __post_init__(self) -> None:
        self.bounds = within(self.unit.bounds, self.offset, self.record.numel)
        self.own = slice(*self.bounds[self.unit.rank : self.unit.rank + 2])
        self.own_numel = self.own.stop - self.own.start

    def of_whole(self, buffer: Tensor) -> Tensor:
        """All of this parameter's elements, in a buffer that spans the unit."""
        return buffer[self.offset : self.offset + self.record.numel]

    def of_shard(self, buffer: Tensor) -> Tensor:
        """This rank's elements of the parameter, in a buffer that spans this rank's shard."""
        start = max(self.offset - self.unit.own.start, 0)
        return buffer[start : start + self.own_numel]

    def boxes(self, mine: Tensor) -> list[tuple[list[int], Tensor]]:
        """This rank's flat elements as boxes of the parameter: each one's corner, and a view."""
        shape, stride = self.record.shape, self.record.stride
        order = sorted(range(len(shape)), key=lambda axis: -stride[axis])
        back = [order.index(axis) for axis in range(len(shape))]
        found, used = [], 0
        for corner, sides in boxes([shape[axis] for axis in order], self.own.start, self.own.stop):
            view = mine[used : (used := used + math.prod(sides))].view(sides).permute(back)
            found.append(([corner[place] for place in back], view))
        return found

    def point_at(self, data: Tensor) -> None:
        """The parameter stays the same object, with the same version counter."""
        with DisableTorchFunctionSubclass():
            Tensor.data.__set__(self.record.parameter, data)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Unit:
    index: int
    block: int
    dtype: torch.dtype  # of the weights that the model computes with
    master_dtype: torch.dtype  # at first: a frozen unit needs no more than it came with
    holds_whole_tensors: bool  # no shard boundary cuts a tensor
    bounds: Bounds
    rank: int
    slots: list[Slot] = field(default_factory=list, repr=False)
    master: Tensor = field(init=False, repr=False)  # this rank's shard of the true values
    weights: Tensor | None = field(default=None, repr=False)  # all of them, while present
    gradient: Tensor | None = field(default=None, repr=False)  # this rank's shard, reduced

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    @property
    def own(self) -> slice:
        return slice(self.bounds[self.rank], self.bounds[self.rank + 1])

    @property
    def shard_numel(self) -> int:
        return self.bounds[self.rank + 1] - self.bounds[self.rank]

    @property
    def wide_dtype(self) -> torch.dtype:
        """For sums, updates and edits."""
        if not self.master_dtype.is_floating_point:
            return self.master_dtype
        return torch.promote_types(self.master_dtype, torch.float32)


def note_changed(slots: list[Slot]) -> None:
    """Autograd then refuses a graph from before the change, as it does in plain torch."""
    with DisableTorchFunctionSubclass():
        torch.autograd.graph.increment_version([slot.record.parameter for slot in slots])
        for slot in slots:
            slot.version = slot.record.parameter._version
            slot.changes += 1


def make_units(
    records: list[Record],
    trained: Container[Record],
    whole: Container[Record],
    rank: int,
    size: int,
) -> list[Unit]:
    """One unit for each kind of parameter in each block. `whole` ones are never cut."""
    kinds: dict[tuple[int, torch.dtype, torch.dtype, bool, bool], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.block):
        master_dtype = torch.promote_types(record.dtype, record.compute_dtype)
        if record in trained:
            master_dtype = torch.promote_types(master_dtype, torch.float32)
        kind = (
            record.block,
            record.compute_dtype,
            master_dtype,
            record in whole,
            record in trained,
        )
        kinds[kind].append(record)

    units: list[Unit] = []
    loads, count = [0] * size, 0
    for (block, dtype, master_dtype, uncut, _), members in kinds.items():
        sizes = [record.numel for record in members]
        layout = whole_layout(sizes, loads) if uncut else sliced_layout(sizes, size)
        unit = Unit(len(units), block, dtype, master_dtype, uncut, layout.bounds, rank)
        for record, offset in zip(members, layout.offsets, strict=True):
            unit.slots.append(Slot(record, unit, count, offset))
            count += 1
        units.append(unit)
    return units
