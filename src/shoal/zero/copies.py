"""Units that several ranks update, and that must stay the same bit for bit.

Pipeline stages that share a weight each have a term of its gradient. The ranks of a tensor group
each have the whole gradient of a weight that is not split, but for rounding.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from shoal.comm.mesh import Mesh
from shoal.comm.roll import agreed
from shoal.comm.transport import Transport
from shoal.errors import MismatchError, listing
from shoal.zero.unit import Slot, Unit

_CHECKED_STEPS = 8
_SPREAD = 1e-2  # of a squared norm: the most by which rounding may part the ranks' gradients
_NOISE = 1e-6  # of the largest squared norm: a smaller gradient may be rounding alone


class Copies:
    def __init__(self, units: list[Unit], mesh: Mesh) -> None:
        self._mesh, self._steps = mesh, 0
        shared = sorted({unit.holders for unit in units if len(unit.holders) > 1})
        self._ties = {holders: mesh.across(holders) for holders in shared}

    def exist_of(self, unit: Unit) -> bool:
        return bool(self._groups(unit))

    def combine_gradients(self, used: list[Slot]) -> None:
        """All ranks must have agreed to this."""
        tensor = self._mesh.tensor
        units = [unit for unit in dict.fromkeys(slot.unit for slot in used) if self.exist_of(unit)]
        for unit in units:
            if unit.gradient is None:
                unit.gradient = self._mesh.world.empty(unit.shard_numel, unit.wide_dtype).zero_()
            if tie := self._ties.get(unit.holders):
                tie.all_reduce(unit.gradient)
        if tensor.size > 1:
            whole = [slot for slot in used if slot.unit.is_here and not slot.unit.is_split]
            # A wrong plan shows at once, and the check stalls a GPU.
            self._steps += 1
            checks = self._steps <= _CHECKED_STEPS or self._steps % _CHECKED_STEPS**2 == 0
            before = tensor.sum(self._squares(whole)) / tensor.size if checks else None
            for unit in dict.fromkeys(slot.unit for slot in whole):
                assert unit.gradient is not None
                tensor.all_reduce(unit.gradient.div_(tensor.size))
            if before is not None:
                self._check_were_alike(whole, before, self._squares(whole))

    def align_masters(self, units: Iterable[Unit]) -> None:
        """After an optimizer that may have drawn random numbers."""
        for unit in units:
            for group in self._groups(unit):
                group.broadcast(values := unit.master.clone())
                unit.master.data.copy_(values)

    def _groups(self, unit: Unit) -> list[Transport]:
        whole = unit.is_here and not unit.is_split and self._mesh.tensor.size > 1
        return [
            each for each in (self._ties.get(unit.holders), whole and self._mesh.tensor) if each
        ]

    def _squares(self, slots: list[Slot]) -> Tensor:
        pieces = [slot.of_shard(slot.unit.gradient) for slot in slots]  # type: ignore[arg-type]
        if not pieces:
            return torch.zeros(0, dtype=torch.float64, device=self._mesh.device)
        return torch.stack([norm.double() for norm in torch._foreach_norm(pieces)]).square()

    def _check_were_alike(self, slots: list[Slot], before: Tensor, after: Tensor) -> None:
        """The mean of the squares exceeds the square of the mean by the ranks' variance."""
        apart = before - after > _SPREAD * after + _NOISE * (after.max() if slots else 0)
        pairs = zip(slots, apart.tolist(), strict=True)
        mine = [slot.record.name for slot, flag in pairs if flag and not slot.record.partly_used]
        if b"\1" in self._mesh.roll.share(bytes([bool(mine)])):
            names = dict.fromkeys(
                name for each in self._mesh.roll.share_json(mine) for name in each
            )
            raise agreed(
                MismatchError(
                    f"The ranks of a tensor group have different gradients for {listing(names)}. "
                    "A weight that is used between a 'colwise' and a 'rowwise' layer needs the "
                    "style 'replicated_with_grad_allreduce'. Otherwise their batches differ, or "
                    "the loss reads activations from between such layers."
                )
            )
