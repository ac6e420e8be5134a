"""The masters, and the weights that the model computes with.

Ranks that share memory keep one copy of the weights between them. Otherwise each keeps its own,
except at stage 3, where weights come and go block by block. Releasing a block only drops
references, so a tensor that still points into it stays valid. The weights of a pipeline's other
stages come and go too, for code that reads them outside a step.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shoal.comm.lane import Wait
from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry
from shoal.config import Config
from shoal.hooks import in_backward
from shoal.structure import ROOT
from shoal.zero.store import Store
from shoal.zero.unit import MASK, Slot, Unit, assemble, point_at

_FETCH = "a read of another stage's weight"
_FETCH_SPLIT = "a read of another stage's split weight"
_BLOCKS_KEPT = 2  # besides the root and a prefetched block


class Weights:
    def __init__(self, units: list[Unit], mesh: Mesh, config: Config, store: Store | None) -> None:
        sharded, everything = config.zero == 3, config.offload == "all"
        self.store = store
        self.units = units
        self.slots = [slot for unit in units for slot in unit.slots]
        self.by_parameter = {id(slot.record.parameter): slot for slot in self.slots}
        self.generation = 0  # goes up whenever a value changes
        self._mesh = mesh
        self.lent: set[Slot] = set()  # inside `gathered`, these point at copies of the masters
        self._one_copy = mesh.shards.shares_memory and not everything
        self._pinned = False
        self._absent = {
            dtype: self._new(1, dtype).fill_(torch.nan if dtype.is_floating_point else 0)[0]
            for dtype in {unit.dtype for unit in units}
        }
        self._blocks: dict[int, list[Unit]] = {}
        self._recent: list[int] = []  # the blocks that are present, the last used at the end
        self._arrivals: dict[Unit, Wait] = {}
        self._joined: list[Tensor] = []
        self._previous = ROOT
        self._successors: dict[tuple[bool, int], int] = {}
        for unit in units:
            self._blocks.setdefault(unit.block, []).append(unit)
            unit.comes_and_goes = not unit.is_here or (sharded and not self._one_copy)
            if not unit.comes_and_goes:
                make = mesh.shards.common if self._one_copy else mesh.shards.empty
                unit.weights = make(unit.numel, unit.dtype)
            if unit.weights is not None and unit.master_dtype == unit.dtype:
                unit.master = unit.weights[unit.own]
            elif store and unit.shard_numel and (everything or unit.master_dtype != unit.dtype):
                unit.master = store.empty(unit.shard_numel, unit.master_dtype)
                if unit.comes_and_goes and not everything:
                    unit.shard = self._new(unit.shard_numel, unit.dtype)
            else:
                unit.master = self._new(unit.shard_numel, unit.master_dtype)
        mesh.roll.servers["gather"] = self._serve_gather
        mesh.roll.servers[_FETCH] = self._serve_fetch
        mesh.roll.servers |= dict.fromkeys(("join", _FETCH_SPLIT), self._serve_join)

    @property
    def all_lent(self) -> bool:
        return 0 < len(self.lent) == len(self.slots)

    def attach(self, slot: Slot) -> None:
        """Point a parameter at its weights, or at NaN while they are absent."""
        if slot in self.lent:
            return
        record, weights = slot.part, slot.unit.weights
        if slot.record.split:
            point_at(slot.record.parameter, self._absent[slot.unit.dtype].expand(slot.record.shape))
        if weights is None:
            data = self._absent[slot.unit.dtype].expand(record.shape)
        else:
            data = self._new(0, slot.unit.dtype)
            # A storage of its own size, so that saving one tensor does not save the whole unit.
            start = slot.offset * data.itemsize
            storage = weights.untyped_storage()[start : start + record.numel * data.itemsize]
            data.set_(storage, 0, record.shape, record.stride)
        point_at(record.parameter, data)

    def require(self, units: Collection[Unit]) -> None:
        """Make these weights present. Any rank may, at any time: the others serve it."""
        units = [unit for unit in units if unit.comes_and_goes]
        if not units or self.all_lent:
            return
        # Under `torch.func`, autograd's saved weights cannot be gathered again.
        self._pinned |= torch._C._are_functorch_transforms_active()
        blocks = list(dict.fromkeys(unit.block for unit in units if unit.block != ROOT))
        if blocks and blocks[-1] != self._previous:
            self._successors[in_backward(), self._previous] = blocks[-1]
            self._previous = blocks[-1]
        self._make_room(blocks)
        for unit in units:
            self._request(unit)
            self._arrivals.pop(unit, lambda: None)()
        successor = self._successors.get((in_backward(), self._previous))
        for unit in self._blocks[successor] if successor is not None else ():
            if unit.is_here and self._mesh.lane.overlaps:
                if unit.block not in self._recent:
                    self._recent.append(unit.block)
                self._request(unit)
            elif self.store and unit.weights is None and self._is_fetched(unit):
                self.store.prefetch(unit.master)

    def keep(self, wanted: bool) -> None:
        """Keep all that is gathered from now on, or let it all go."""
        self._pinned = wanted
        if not wanted:
            self.release_all()

    @contextmanager
    def pinned(self, slots: list[Slot]) -> Iterator[None]:
        before, self._pinned = self._pinned, True
        try:
            self.require([slot.unit for slot in slots])
            yield
        finally:
            self._pinned &= before

    def release_all(self) -> None:
        for block in (ROOT, *self._recent):
            self._release(block)
        self._recent, self._previous, self._pinned = [], ROOT, False

    def own(self, slot: Slot) -> Tensor:
        """This rank's true values of a parameter, where they lie."""
        if self.store:
            self.store.use(slot.unit.master)
        # Through `.data`, since a master's version counter tells of edits by its optimizer.
        return slot.of_shard(slot.unit.master.data)

    def read(self, slot: Slot, far: bool = True) -> Tensor:
        """A parameter's true values, flat and whole. All ranks must have agreed to this."""
        values = self._new(slot.part.numel, slot.unit.master.dtype)
        values[slot.own] = self.own(slot)
        assemble(slot.unit, values, slot.bounds, self._mesh, far)
        return slot.joined(values, self._mesh).to(slot.unit.wide_dtype)

    def joined(self, slot: Slot) -> Tensor:
        """A copy of a split parameter's weights. Any rank may ask, at any time."""
        here = slot.unit.is_here
        self._mesh.roll.ask(
            "join" if here else _FETCH_SPLIT, slot.index, slot.unit.index, local=here
        )
        return slot.record.shaped(self._joined.pop().to(slot.unit.dtype))

    def write(self, slot: Slot, values: Tensor, source: int = 0) -> None:
        """Make rank `source`'s flat values the true ones. All ranks must have agreed to this."""
        self._mesh.world.broadcast(values, source)
        self.set(slot, values)
        if MASK in slot.extras or slot.limits:
            slot.constrain()
            self.publish([slot.unit])

    def set(self, slot: Slot, values: Tensor) -> None:
        """Like `write`, for values that every rank has. Call `changed` afterwards."""
        self.stand_still()
        unit, values = slot.unit, slot.part_of(values)
        slot.changes += 1
        self.own(slot).copy_(values[slot.own])
        if unit.shard is not None:
            slot.of_shard(unit.shard).copy_(values[slot.own])
        if unit.weights is not None:
            mine = slot.own if self._one_copy else slice(None)
            slot.of_whole(unit.weights.data)[mine] = values[mine].to(unit.master.dtype)

    def publish(self, units: Collection[Unit]) -> None:
        """Bring the weights up to date with these units' masters."""
        self.cast(units)
        self.spread(units)

    def cast(self, units: Iterable[Unit]) -> None:
        """This rank's part of publishing."""
        for unit in units:
            resident = unit.weights is not None and not unit.comes_and_goes
            target = unit.weights[unit.own] if resident else unit.shard  # type: ignore[index]
            if target is not None and unit.master.dtype != unit.dtype:
                target.copy_(unit.master)

    def spread(self, units: Iterable[Unit]) -> None:
        """The rest of it."""
        for unit in units:
            if unit.weights is not None and not unit.comes_and_goes and not self._one_copy:
                self._mesh.shards.gather(unit.weights, unit.bounds)
        self.changed()

    def stand_still(self) -> None:
        """Before a master is written: no copy of its old values is kept, or on its way."""
        self.release_all()
        if self.store:
            self.store.settle()

    def changed(self) -> None:
        self.generation += 1
        self.release_all()
        self._mesh.roll.share(b"\0")  # nobody reads a shared copy until all have written

    def close(self) -> None:
        for unit in self.units:
            unit.weights, unit.shard, unit.master = None, None, self._new(0, unit.master_dtype)
            unit.comes_and_goes = False
            for slot in unit.slots:
                slot.extras.clear()
        self.units, self._absent, self.store = [], {}, None

    def _is_fetched(self, unit: Unit) -> bool:
        return bool(self.store and unit.shard is None and self.store.holds(unit.master))

    def _new(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(numel, dtype=dtype, device=self._mesh.device)

    def _make_room(self, blocks: list[int]) -> None:
        if not blocks:
            return
        others = [block for block in self._recent if block not in blocks]
        room = max(_BLOCKS_KEPT + self._mesh.lane.overlaps - len(blocks), 0)
        while len(others) > room and not self._pinned:
            self._release(others.pop(0))
        self._recent = others + blocks

    def _release(self, block: int) -> None:
        for unit in self._blocks.get(block, ()):
            if unit.weights is not None and unit.comes_and_goes:
                self._arrivals.pop(unit, lambda: None)()
                unit.weights = None
                for slot in unit.slots:
                    self.attach(slot)

    def _request(self, unit: Unit) -> None:
        if unit.weights is None:
            order = backward_order(unit) if in_backward() else unit.index
            verb = "gather" if unit.is_here else _FETCH
            self._mesh.roll.ask(verb, unit.index, order, local=unit.is_here)

    def _serve_gather(self, request: Entry, wanted: bool) -> None:
        if not (unit := self.units[request.subject]).is_here:
            return
        weights = self._mesh.shards.empty(unit.numel, unit.dtype)
        fetch = self.store.fetch(unit.master) if self.store and self._is_fetched(unit) else None

        def gather() -> None:
            weights[unit.own] = (
                fetch() if fetch else unit.master if unit.shard is None else unit.shard
            )
            self._mesh.shards.gather(weights, unit.bounds)

        arrival = self._mesh.lane.run(gather)
        if not wanted:
            return arrival()
        self._arrivals[unit] = arrival
        self._take(unit, weights)

    def _serve_fetch(self, request: Entry, wanted: bool) -> None:
        unit = self.units[request.subject]
        weights = self._new(unit.numel, unit.dtype)
        weights[unit.own] = unit.master
        assemble(unit, weights, unit.bounds, self._mesh)
        if wanted:
            self._take(unit, weights)

    def _serve_join(self, request: Entry, wanted: bool) -> None:
        slot, far = self.slots[request.subject], request.verb == _FETCH_SPLIT
        if far or slot.unit.is_here:
            self._joined += [self.read(slot, far)] * wanted

    def _take(self, unit: Unit, weights: Tensor) -> None:
        unit.weights = weights
        for slot in unit.slots:
            self.attach(slot)


def backward_order(unit: Unit) -> int:
    """After every forward request, and from the last unit to the first."""
    return (1 << 40) - 2 * unit.index
