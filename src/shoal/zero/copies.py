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
_CAUSES = (
    "Perhaps their batches differ, the loss reads activations from between a 'colwise' and a "
    "'rowwise' layer, or dropout there acts on a whole activation."
)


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
        if tensor.size > 1:
            whole = [slot for slot in used if slot.unit.is_here and not slot.unit.is_split]
            before = tensor.sum(self._squares(whole)) / tensor.size if self._checks else None
            for unit in dict.fromkeys(slot.unit for slot in whole):
                assert unit.gradient is not None
                tensor.all_reduce(unit.gradient.div_(tensor.size))
            if before is not None:
                self._check_were_alike(whole, before, self._squares(whole))
        for unit in units:
            if unit.gradient is not None and (tie := self._ties.get(unit.holders)):
                tie.all_reduce(unit.gradient)

    def check_losses(self, mine: Tensor) -> None:
        """Once a step. All ranks must have agreed to this."""
        checks, self._steps, size = self._checks, self._steps + 1, self._mesh.tensor.size
        if size > 1 and checks:
            losses = self._mesh.roll.share_json(float(mine))
            firsts = (losses[rank - rank % size] for rank in range(len(losses)))
            limit = 1e-6 if mine.is_cpu else 1e-3  # a GPU's sums need not repeat
            if any(abs(a - b) > limit * abs(b) for a, b in zip(losses, firsts, strict=True)):
                raise agreed(
                    MismatchError(f"The ranks of a tensor group have different losses. {_CAUSES}")
                )

    @property
    def _checks(self) -> bool:
        """A wrong plan shows at once, and a check stalls a GPU."""
        return self._steps < _CHECKED_STEPS or self._steps % _CHECKED_STEPS**2 == 0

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
                    "A weight that sees only a rank's part needs the style "
                    f"'replicated_with_grad_allreduce'. {_CAUSES}"
                )
            )
