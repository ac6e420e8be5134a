"""The one path that gradients take: into a unit's local buffer, then summed into its shards.

Backward only adds, and a unit may be reduced any number of times. So a guess that a unit is
complete can cost an extra exchange, but never a wrong sum.
"""

import operator
import struct
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.comm.lane import Wait
from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry
from shoal.comm.transport import Transport, sum_into
from shoal.errors import ShoalError
from shoal.kernels.destination import Place, Write
from shoal.structure import ROOT
from shoal.zero.copies import Copies
from shoal.zero.store import Store
from shoal.zero.unit import Slot, Unit, squared_norm
from shoal.zero.weights import backward_order

_BLOCKS_OPEN = 2  # besides the root; an idle parameter must not keep its block's buffer waiting
_REDUCES_IN_FLIGHT = 1
_NOTHING, _NARROW, _WIDE = range(3)  # what a rank holds for a unit
_WEIGHT = struct.Struct("d")
_RAW_GRAD: Any = Tensor.grad  # autograd's own field, which a held parameter's `.grad` hides


@dataclass
class _Buffer:
    flat: Tensor
    written: set[Slot] = field(default_factory=set)  # the rest of `flat` is garbage


@dataclass(frozen=True)
class Totals:
    """What the ranks have accumulated between them."""

    weight: float
    used: list[Slot]  # the parameters that got a gradient on some rank


class Turn(NamedTuple):
    """A backward pass's place among the others."""

    # Applied as gradients are stored, so that hooks, and auxiliary losses that a model injects in
    # backward, work on the scale of a mean loss.
    multiple: float
    last: bool  # no other pass over these weights comes before the step
    again: bool  # another follows at once, and the sums are to stay here until then


class Gradients:
    _engines_in_backward: ClassVar[int] = 0

    def __init__(self, units: list[Unit], mesh: Mesh, sharded: bool, store: Store | None) -> None:
        """`store` takes the reduced shards, between their unit's backward pass and its update."""
        self._store, self._homes = store, dict[Unit, Tensor]()
        self.running = False
        self.unsettled = False
        self.before_reduce = lambda: None
        self._units, self._mesh, self._sharded = units, mesh, sharded
        self._is_unsharded = mesh.shards.size == 1 and mesh.replicas.size > 1
        self._slots = [slot for unit in units for slot in unit.slots]
        self._used = np.zeros(len(self._slots), dtype=np.uint8)  # here, since `settle`
        self._settled_used = self._used.copy()
        self._turn = self._running_turn = Turn(1.0, last=False, again=False)
        self._do: Callable[[Callable[[], None]], None] = operator.call
        self._buffers: dict[Unit, _Buffer] = {}
        self._touched: dict[Unit, None] = {}  # open in this pass, the last written at the end
        self._sums: dict[Unit, Tensor] = {}  # of earlier 16-bit buffers, not yet reduced
        self._in_flight: deque[tuple[Wait, Unit]] = deque()
        self._missing: Counter[Unit] = Counter()
        self._reduce_early = False
        self._task: int | None = None
        self.copies = Copies(units, mesh)
        self.handles = [
            self._hook(slot) for slot in self._slots if slot.unit.dtype.is_floating_point
        ]
        mesh.roll.servers["reduce"] = self._serve_reduce

    def backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], turn: Turn, defer: bool
    ) -> Callable[[], None]:
        """With `defer`, all that concerns the weights' gradients waits for the result's call."""
        jobs: deque[Callable[[], None]] = deque()
        self._do = jobs.append if defer else operator.call
        self.unsettled, self._running_turn = True, turn
        self._do(partial(self._begin, turn))
        # A rank's branch may hold nothing trainable.
        roots = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        for output, _ in roots:
            output.register_hook(self._note_task)
        self.running = True
        Gradients._engines_in_backward += 1
        try:
            torch.autograd.backward([pair[0] for pair in roots], [pair[1] for pair in roots])  # type: ignore[misc]
            self._do(self._end)
        finally:
            Gradients._engines_in_backward -= 1
            self.running, self._task, self._do = False, None, operator.call
        return partial(_work_off, jobs)

    @property
    def multiple(self) -> float:
        """Of the backward pass that is running."""
        return self._running_turn.multiple

    def destination(self, slot: Slot, write: Write) -> bool:
        """Let a kernel put a gradient in place itself.

        Not in any pass but the engine's own, such as a `torch.autograd.grad` nested in it.
        """
        own_pass = torch._C._current_graph_task_id() == self._task and not torch.is_grad_enabled()
        if allowed := own_pass and not slot.record.parameter._backward_hooks:
            self._do(lambda: write(self._open(slot)))
        return allowed

    def settle(self, weight: float) -> Totals:
        """Reduce what is still local. All ranks must have agreed to this."""
        held = bytes(self._held(unit) for unit in self._units)
        reports = self._mesh.roll.share(_WEIGHT.pack(weight) + held + self._used.tobytes())
        flags = np.max([np.frombuffer(each, np.uint8, offset=_WEIGHT.size) for each in reports], 0)
        for unit, widest in zip(self._units, flags, strict=False):
            if widest != _NOTHING and unit.is_here:
                self._reduce_last(unit, self._contribution(unit, widest, contribute=True))
        self._wait_until(0)
        fresh = [self._slots[index] for index in np.flatnonzero(flags[len(held) :])]
        self.copies.combine_gradients(fresh)
        self.unsettled = False
        self._settled_used |= flags[len(held) :]
        self._used[:] = 0
        used = [self._slots[index] for index in np.flatnonzero(self._settled_used)]
        return Totals(sum(_WEIGHT.unpack_from(each)[0] for each in reports), used)

    def bring_back(self, unit: Unit) -> None:
        if self._store and unit.square is not None:
            unit.gradient, unit.square = self._store.fetch(self._homes[unit])(), None

    def close(self) -> None:
        self._store, self._homes = None, {}

    def mark(self, slot: Slot, used: bool) -> None:
        self._settled_used[slot.index] = used

    def clear(self) -> None:
        self._wait_until(0)
        self.unsettled = False
        self._used[:] = self._settled_used[:] = 0
        self._buffers.clear()
        self._touched.clear()
        self._sums.clear()
        for unit in self._units:
            unit.gradient = unit.square = None

    def _hook(self, slot: Slot) -> torch.utils.hooks.RemovableHandle:
        # A frozen parameter refuses a hook, but keeps one for when it is unfrozen.
        parameter = slot.part.parameter
        trainable = parameter.requires_grad
        parameter.requires_grad_(True).grad = None
        # Weakly, since the garbage collector cannot see a cycle through such a hook.
        arrived = partial(Gradients._arrived, weakref.proxy(self), slot.index)
        handle = parameter.register_post_accumulate_grad_hook(arrived)
        parameter.requires_grad_(trainable)
        return handle

    def _note_task(self, _: Tensor) -> None:
        self._task = torch._C._current_graph_task_id()

    def _arrived(self, index: int, parameter: Tensor) -> None:
        slot = self._slots[index]
        if type(parameter) is torch.nn.Parameter:  # inside `gathered`, the model is ordinary
            return
        with DisableTorchFunctionSubclass(), torch.no_grad():
            gradient = _RAW_GRAD.__get__(parameter)
            _RAW_GRAD.__set__(parameter, None)
            if not self.running:
                if Gradients._engines_in_backward:
                    return  # another engine's loss passes through this model, as in a GAN
                raise ShoalError("Call engine.backward(loss) instead of loss.backward().")
            self._do(partial(self._add, slot, gradient))

    def _begin(self, turn: Turn) -> None:
        self._turn, self._touched = turn, {}
        wanted = turn.last or (self._sharded and not turn.again)
        self._reduce_early = wanted and (self._mesh.data_size > 1 or self._store is not None)
        for unit in list(self._buffers):
            if unit.dtype != unit.wide_dtype:
                self._widen(unit)
        with DisableTorchFunctionSubclass():
            trainable = [slot for slot in self._slots if slot.record.parameter.requires_grad]
        self._missing = Counter(slot.unit for slot in trainable)

    def _end(self) -> None:
        for unit in list(self._touched):
            self._complete(unit)

    def _add(self, slot: Slot, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._open(slot).put(gradient.to_dense())
        self._missing[slot.unit] -= 1
        if not self._missing[slot.unit] and slot.unit in self._touched:
            self._complete(slot.unit)

    def _open(self, slot: Slot) -> Place:
        unit = slot.unit
        if unit not in self._buffers:
            if self._reduce_early:
                self._make_room(unit)
            if self._store and unit.square is not None:
                self._store.prefetch(self._homes[unit])
            self._buffers[unit] = _Buffer(self._pool(unit).empty(unit.numel, unit.dtype))
        buffer = self._buffers[unit]
        self._touched[unit] = self._touched.pop(unit, None)
        first = slot not in buffer.written
        buffer.written.add(slot)
        self._used[slot.index] = True
        return Place(slot.part.shaped(slot.of_whole(buffer.flat)), first, self._turn.multiple)

    def _pool(self, unit: Unit) -> Transport:
        """Whose buffers suit all the exchanges that this unit's gradient goes through."""
        if self.copies.exist_of(unit):
            return self._mesh.world
        return self._mesh.replicas if self._is_unsharded else self._mesh.shards

    def _make_room(self, unit: Unit) -> None:
        others = [each for each in self._touched if each.block not in (ROOT, unit.block)]
        while len({each.block for each in others}) >= _BLOCKS_OPEN:
            self._complete(others.pop(0))

    def _complete(self, unit: Unit) -> None:
        del self._touched[unit]
        if self._turn.last and unit.block == ROOT:
            return  # nothing is left to overlap with, and `settle` needs less memory for it
        if self._reduce_early:
            order = backward_order(unit) + 1
            self._mesh.roll.ask("reduce", unit.index, order, self._held(unit), local=True)
        elif unit in self._sums:
            self._widen(unit)

    def _held(self, unit: Unit) -> int:
        return _WIDE if unit in self._sums else _NARROW if unit in self._buffers else _NOTHING

    def _take(self, unit: Unit) -> Tensor:
        """Close a unit's buffer, with zeros for the parameters that were idle."""
        buffer = self._buffers.pop(unit)
        for slot in unit.slots:
            if slot not in buffer.written:
                slot.of_whole(buffer.flat).zero_()
        return buffer.flat

    def _widen(self, unit: Unit) -> None:
        if unit not in self._buffers:
            return
        flat = self._take(unit)
        if unit in self._sums:
            sum_into(self._sums[unit], [flat], add=True)
        else:
            self._sums[unit] = self._pool(unit).empty(unit.numel, unit.wide_dtype).copy_(flat)

    def _serve_reduce(self, request: Entry, wanted: bool) -> None:
        unit = self._units[request.subject]
        self.before_reduce()
        self._reduce(unit, self._contribution(unit, int(request.value), wanted))

    def _contribution(self, unit: Unit, held: int, contribute: bool) -> Tensor:
        """This rank's buffer for an exchange of the kind `held`, or zeros."""
        if contribute and held == _WIDE:
            self._widen(unit)
        if contribute and self._held(unit) == held:
            return self._sums.pop(unit) if held == _WIDE else self._take(unit)
        dtype = unit.wide_dtype if held == _WIDE else unit.dtype
        return self._pool(unit).empty(unit.numel, dtype).zero_()

    def _reduce_last(self, unit: Unit, local: Tensor) -> None:
        """No backward follows, so the sum may take the place of the local buffer."""
        if unit.gradient is None and self._mesh.replicas.size == 1:
            unit.gradient = self._mesh.shards.reduce_in_place(local, unit.bounds, unit.wide_dtype)
            if unit.gradient is not None:
                return
        self._reduce(unit, local)

    def _reduce(self, unit: Unit, local: Tensor) -> None:
        shards, replicas = self._mesh.shards, self._mesh.replicas
        # One that no other rank will read can take the memory that activations have left.
        is_read = replicas.size > 1 or self.copies.exist_of(unit)
        new = self._mesh.world.empty if is_read else partial(Transport.empty, shards)
        new_shard = partial(new, unit.shard_numel, unit.wide_dtype)
        self.bring_back(unit)
        add = unit.gradient is not None
        total = unit.gradient = new_shard() if unit.gradient is None else unit.gradient
        addend = new_shard() if add and replicas.size > 1 else total

        def reduce() -> None:
            if self._is_unsharded:
                replicas.all_reduce(local, into=addend)
            else:
                shards.reduce(local, unit.bounds, addend, add and addend is total)
                if replicas.size > 1:
                    replicas.all_reduce(addend)
            if addend is not total:
                total.add_(addend)

        self._in_flight.append((self._mesh.lane.run(reduce), unit))
        self._wait_until(_REDUCES_IN_FLIGHT * self._mesh.lane.overlaps)

    def _wait_until(self, in_flight: int) -> None:
        while len(self._in_flight) > in_flight:
            self._in_flight[0][0]()
            unit = self._in_flight.popleft()[1]
            if all(other is not unit for _, other in self._in_flight):
                self._put_away(unit)

    def _put_away(self, unit: Unit) -> None:
        """Not one that is needed again before the update, nor the root, which is done last."""
        stays = unit.block == ROOT or self.copies.exist_of(unit) or not unit.shard_numel
        if self._store and unit.gradient is not None and not stays:
            if unit not in self._homes:
                self._homes[unit] = self._store.empty(unit.shard_numel, unit.wide_dtype)
            for slot in unit.slots:
                slot.mask(unit.gradient)
            unit.square = squared_norm(unit.slots)
            self._store.put(self._homes[unit], unit.gradient)
            self._store.keep_up()
            unit.gradient = self._homes[unit]


@torch.no_grad()
def _work_off(jobs: deque[Callable[[], None]]) -> None:
    while jobs:  # each job lets go of its activations as it ends
        jobs.popleft()()
