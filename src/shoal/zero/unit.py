"""Units: parameters that share flat buffers and are exchanged together."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.comm import parts
from shoal.comm.mesh import Mesh
from shoal.comm.transport import CACHED
from shoal.geometry import Bounds, boxes, sliced_layout, whole_layout, within
from shoal.structure import Record

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Among a slot's extras: where its weights are free and not held at zero, and their moving average.
MASK, AVERAGE = "mask", "average"
_NORM_PIECE = 1 << 18  # the CPU kernel sums in fp32, and drifts over longer runs


@dataclass(eq=False)
class Slot:
    """A parameter's place in its unit."""

    record: Record
    unit: "Unit" = field(repr=False)
    index: int  # among all the slots of the model
    offset: int
    version: int = 0  # the parameter's version counter after the last change that Shoal knows of
    changes: int = 0  # how often its values have changed
    extras: dict[str, Tensor] = field(default_factory=dict, repr=False)  # for its own elements
    limits: tuple[float, float] | None = None  # of its values

    def __post_init__(self) -> None:
        self.part = self.record.part  # all that follows is about this
        own = self.unit.own
        self.own = slice(*within((own.start, own.stop), self.offset, self.part.numel))
        self.own_numel = self.own.stop - self.own.start

    @property
    def bounds(self) -> Bounds:
        return within(self.unit.bounds, self.offset, self.part.numel)

    def of_whole(self, buffer: Tensor) -> Tensor:
        """All of this parameter's elements, in a buffer that spans the unit."""
        return buffer[self.offset : self.offset + self.part.numel]

    def of_shard(self, buffer: Tensor) -> Tensor:
        """This rank's elements of the parameter, in a buffer that spans this rank's shard."""
        start = max(self.offset - self.unit.own.start, 0)
        return buffer[start : start + self.own_numel]

    def boxes(self, mine: Tensor) -> list[tuple[list[int], Tensor]]:
        """This rank's flat elements as boxes of the parameter: each one's corner, and a view."""
        shape, stride = self.part.shape, self.part.stride
        order = sorted(range(len(shape)), key=lambda axis: -stride[axis])
        back = [order.index(axis) for axis in range(len(shape))]
        found, used = [], 0
        for corner, sides in boxes([shape[axis] for axis in order], self.own.start, self.own.stop):
            view = mine[used : (used := used + math.prod(sides))].view(sides).permute(back)
            found.append(([corner[place] for place in back], view))
        return [box for each in found for box in self._in_whole(*each)]

    def constrain(self) -> None:
        """Bring the master within its limits and its mask."""
        if self.limits:
            self.of_shard(self.unit.master.data).clamp_(*self.limits)
        self.mask(self.unit.master.data)

    def mask(self, shard: Tensor) -> None:
        if (kept := self.extras.get(MASK)) is not None:
            # On the bits, which is several times as fast as masked_fill, and also clears a NaN.
            bits = self.of_shard(shard).view(_INTEGERS[shard.itemsize])
            flags = kept.to(shard.device).view(torch.int8)
            size = CACHED if shard.is_cpu else max(len(flags), 1)  # the CPU first widens the flags
            for piece, keeps in zip(bits.split(size), flags.split(size), strict=True):
                piece.mul_(keeps)

    def part_of(self, whole: Tensor) -> Tensor:
        """From the whole parameter's flat values, those of this rank's part."""
        if (split := self.record.split) is None:
            return whole
        flat = whole.new_empty(self.part.numel)
        self.part.shaped(flat).copy_(parts.take(self.record.shaped(whole), split))
        return flat

    def joined(self, part: Tensor, mesh: Mesh) -> Tensor:
        """The reverse of `part_of`. The ranks of a tensor group call it together."""
        if (split := self.record.split) is None:
            return part
        flat = part.new_empty(self.record.numel)
        self.record.shaped(flat).copy_(parts.join(self.part.shaped(part), split, mesh.tensor))
        return flat

    @property
    def parameters(self) -> list[torch.nn.Parameter]:
        """The model's own, and the one that holds this rank's part if that is another."""
        return [self.record.parameter, self.part.parameter][: 1 + bool(self.record.split)]

    def _in_whole(self, corner: list[int], view: Tensor) -> Iterator[tuple[list[int], Tensor]]:
        if (split := self.record.split) is None:
            yield corner, view
            return
        for offset, start, length in split.placed(corner[split.axis], view.shape[split.axis]):
            moved = list(corner)
            moved[split.axis] = start
            yield moved, view.narrow(split.axis, offset, length)


def point_at(parameter: Tensor, data: Tensor) -> None:
    """The parameter stays the same object, with the same version counter."""
    with DisableTorchFunctionSubclass():
        Tensor.data.__set__(parameter, data)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Unit:
    index: int
    block: int
    dtype: torch.dtype  # of the weights that the model computes with
    master_dtype: torch.dtype  # at first: a frozen unit needs no more than it came with
    holds_whole_tensors: bool  # no shard boundary cuts a tensor
    bounds: Bounds
    holders: tuple[int, ...]  # the pipeline ranks that have it
    rank: int | None  # among the shards; None if it is another stage's
    comes_and_goes: bool = False  # the weights are gathered for each use
    slots: list[Slot] = field(default_factory=list, repr=False)
    master: Tensor = field(init=False, repr=False)  # this rank's shard of the true values
    weights: Tensor | None = field(default=None, repr=False)  # all of them, while present
    shard: Tensor | None = field(default=None, repr=False)  # of them, if the master is offloaded
    gradient: Tensor | None = field(default=None, repr=False)  # this rank's shard, reduced
    square: Tensor | float | None = field(
        default=None, repr=False
    )  # its squared norm, while offloaded

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    @property
    def own(self) -> slice:
        return _part(self.bounds, self.rank)

    @property
    def shard_numel(self) -> int:
        return self.own.stop - self.own.start

    @property
    def is_split(self) -> bool:
        return self.slots[0].record.split is not None

    @property
    def is_here(self) -> bool:
        return self.rank is not None

    def is_first_copy(self, mesh: Mesh) -> bool:
        """Among the stages that share it and the ranks of a tensor group; replicas aside."""
        return self.holders[0] == mesh.pipeline.rank and (self.is_split or mesh.tensor.rank == 0)

    @property
    def wide_dtype(self) -> torch.dtype:
        """For sums, updates and edits."""
        if not self.master_dtype.is_floating_point:
            return self.master_dtype
        return torch.promote_types(self.master_dtype, torch.float32)


def _part(bounds: Bounds, rank: int | None) -> slice:
    return slice(0, 0) if rank is None else slice(*bounds[rank : rank + 2])


def assemble(unit: Unit, whole: Tensor, bounds: Bounds, mesh: Mesh, far: bool = True) -> None:
    """Complete `whole` from what each rank has filled; if `far`, on the other stages too."""
    if unit.is_here:
        mesh.shards.gather(whole, bounds)
    if far and len(unit.holders) < mesh.pipeline.size:
        mesh.pipeline.broadcast(whole, unit.holders[0])


def squared_norm(slots: list[Slot], share: slice = slice(None)) -> Tensor | float:
    """Of this rank's reduced gradients, or of a `share` of their pieces."""
    pieces = [slot.of_shard(slot.unit.gradient) for slot in slots]  # type: ignore[arg-type]
    if pieces and pieces[0].is_cpu:
        pieces = [part for piece in pieces for part in piece.split(_NORM_PIECE)]
    pieces = pieces[share]
    return torch.stack(torch._foreach_norm(pieces)).double().square().sum() if pieces else 0.0


def note_changed(slots: list[Slot]) -> None:
    """Autograd then refuses a graph from before the change, as it does in plain torch."""
    with DisableTorchFunctionSubclass():
        torch.autograd.graph.increment_version([each for slot in slots for each in slot.parameters])
        for slot in slots:
            slot.version = slot.record.parameter._version
            slot.changes += 1


def _room_for(record: Record) -> int:
    """That of the largest part, so that all the ranks of a tensor group have one layout."""
    return math.prod(record.split.shape_of(record.shape, 0)) if record.split else record.numel


class _Kind(NamedTuple):
    block: int
    dtype: torch.dtype
    master_dtype: torch.dtype
    holders: tuple[int, ...]
    split: bool
    uncut: bool
    trained: bool


def make_units(
    records: list[Record], trained: Container[Record], whole: Container[Record], mesh: Mesh
) -> list[Unit]:
    """One unit for each kind of parameter in each block. `whole` ones are never cut."""
    kinds: dict[_Kind, list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.block):
        master_dtype = torch.promote_types(record.dtype, record.compute_dtype)
        if record in trained:
            master_dtype = torch.promote_types(master_dtype, torch.float32)
        place = record.block, record.compute_dtype, master_dtype, record.holders
        kinds[_Kind(*place, bool(record.split), record in whole, record in trained)].append(record)

    units: list[Unit] = []
    size, count = mesh.shards.size, 0
    loads: dict[object, list[int]] = defaultdict(lambda: [0] * size)
    for (block, dtype, master_dtype, holders, split, uncut, _), members in kinds.items():
        sizes = [*map(_room_for, members)]
        layout = whole_layout(sizes, loads[holders, split]) if uncut else sliced_layout(sizes, size)
        rank = mesh.shards.rank if mesh.pipeline.rank in holders else None
        unit = Unit(len(units), block, dtype, master_dtype, uncut, layout.bounds, holders, rank)
        for record, offset in zip(members, layout.offsets, strict=True):
            unit.slots.append(Slot(record, unit, count, offset))
            count += 1
        units.append(unit)
    return units
