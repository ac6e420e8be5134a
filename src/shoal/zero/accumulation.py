"""The weighted mean of the losses since the last step, and its gradient as `.grad` shows it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry, agreed
from shoal.errors import MismatchError, ShoalError, listing
from shoal.precision import LossScale
from shoal.zero.gradients import Gradients, Totals, Turn
from shoal.zero.unit import Slot, Unit, assemble

_UNSEEN = torch.ones((), device="cpu")  # stands for a gradient that nobody has read
_AFTER_ALL_OTHERS = 1 << 50  # so that every rank has finished its backward passes


class Accumulation:
    def __init__(
        self, units: list[Unit], mesh: Mesh, gradients: Gradients, scale: LossScale | None
    ) -> None:
        self.gradients = gradients
        self.scale = scale
        self.calls, self.before_backward = 0, lambda: None
        self.rows_interact = False  # so those of a loss with no weight still get a gradient
        self.weight = 0.0  # of this rank's losses
        # Weights are counted in this unit, the first that any rank saw. So equal weights cost no
        # rounding, and thousands of tokens do not push fp16 out of range.
        self.weight_unit = 0.0
        self.lasting_unit = 0.0  # as of the last step, when all stages were known to have it
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=mesh.device)
        self._units, self._mesh = units, mesh
        self._shown: dict[Slot, Tensor | None] = {}  # whole gradients that user code may edit
        self._shown_totals = Totals(0.0, [])
        self.gradients.before_reduce = self._take_back
        mesh.roll.servers["show"] = self._serve_show
        mesh.roll.servers["calibrate"] = self._serve_calibrate
        mesh.roll.servers["zero_grad"] = lambda *_: self.clear()

    def count(self, loss: Tensor, weight: float) -> Tensor:
        """Take note of a loss, and return what backward starts from."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ShoalError(f"The loss must be a tensor of one element, a mean; got {found}.")
        if self._was_zeroed():
            self._mesh.roll.ask("zero_grad")
        if weight:  # otherwise its mean is 0/0
            self.weight += weight * (self._mesh.tensor.rank == 0)  # a group has one loss
            self.loss_sum += loss.detach().to(self.loss_sum).reshape(()) * weight
        return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * (
            self._scale * (weight > 0)
        )

    def take_over(self, total: float) -> None:
        """Count this rank's losses so far as `total` between them, whatever their weights."""
        self.weight = total * (self._mesh.tensor.rank == 0)

    def backward(
        self,
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        weight: float,
        *,
        last: bool = False,
        again: bool = False,
        defer: bool = False,
    ) -> Callable[[], None]:
        """From a loss that `count` gave, or from a stage's outputs. See `Gradients.backward`."""
        self.before_backward()
        self.calls += 1
        if weight == 0 and not self.rows_interact:
            return lambda: None
        if weight and not self.weight_unit:
            heaviest_first = -2000 - math.ceil(math.log2(weight))
            self._mesh.roll.ask("calibrate", order=heaviest_first, value=weight, local=True)
        turn = Turn(weight / self.weight_unit if weight else 1.0, last, again)
        return self.gradients.backward(outputs, gradients, turn, defer)

    def finish(self) -> Totals:
        """Reduce everything into the shards, edits included. All ranks must have agreed to this."""
        self._take_back()
        self.lasting_unit = self.weight_unit
        totals = self.gradients.settle(self.weight)
        self.gradients.copies.check_losses(self.loss_sum)
        return totals

    def divisor(self, totals: Totals) -> float:
        """What the reduced sums are divided by to give the gradient of the mean loss."""
        return totals.weight / self.weight_unit * self._scale if totals.weight else 1.0

    def clear(self) -> None:
        self.calls, self.weight = 0, 0.0
        self.loss_sum.zero_()
        self._shown.clear()
        self.gradients.clear()

    def gradient(self, slot: Slot) -> Tensor | None:
        """The whole gradient of the mean loss so far, over all ranks."""
        if self.gradients.running:
            raise ShoalError(
                f"`{slot.record.name}.grad` is not complete during backward. Read it after "
                "engine.backward(loss), or use register_hook on the parameter."
            )
        if (
            self.calls
            and not torch.compiler.is_compiling()
            and (self.gradients.unsettled or slot not in self._shown)
        ):
            self._mesh.roll.ask("show", slot.unit.index, _AFTER_ALL_OTHERS)
        return self._shown.get(slot)

    def set_gradient(self, slot: Slot, value: Tensor | None) -> None:
        if value is not None and (not self.calls or value.shape != slot.record.shape):
            raise ShoalError(
                f"`{slot.record.name}.grad` takes a tensor of the parameter's shape, between "
                "engine.backward(loss) and engine.step()."
            )
        if self.gradient(slot) is not value:
            self._shown[slot] = value
            if value is None and self._was_zeroed(to_none=True):
                self.clear()

    @property
    def _scale(self) -> float:
        return 1.0 if self.scale is None else self.scale.value

    def _was_zeroed(self, to_none: bool = False) -> bool:
        """After a `zero_grad`, the dropped losses no longer count in the mean."""
        used = self._shown_totals.used
        if not used or self.gradients.unsettled or len(self._shown) < len(used):
            return False
        gradients = (self._shown.get(slot, _UNSEEN) for slot in reversed(used))
        return all(each is None or not (to_none or each.any()) for each in gradients)

    def _serve_calibrate(self, request: Entry, wanted: bool) -> None:
        self.weight_unit = self.weight_unit or request.value

    def _serve_show(self, request: Entry, wanted: bool) -> None:
        if b"\1" in self._mesh.roll.share(bytes([self.gradients.unsettled])):
            self._take_back()
        unit = self._units[request.subject]
        if unit.slots[0] in self._shown:
            return
        totals = self._shown_totals = self.gradients.settle(self.weight)
        self._shown.update(dict.fromkeys(unit.slots))
        if used := [slot for slot in totals.used if slot.unit is unit]:
            whole = torch.empty(unit.numel, dtype=unit.wide_dtype, device=self._mesh.device)
            self.gradients.bring_back(unit)
            if unit.gradient is not None:
                for slot in used:
                    slot.mask(unit.gradient)
                torch.div(unit.gradient, self.divisor(totals), out=whole[unit.own])
            assemble(unit, whole, unit.bounds, self._mesh)
            for slot in used:
                self._shown[slot] = slot.record.shaped(
                    slot.joined(slot.of_whole(whole), self._mesh)
                )

    @torch.no_grad()
    def _take_back(self) -> None:
        """Put the edits of shown gradients into the shards."""
        shown, self._shown = self._shown, {}
        if not shown:
            return
        self._check_same_edits(shown)
        divisor = self.divisor(self._shown_totals)
        for slot, gradient in shown.items():
            unit = slot.unit
            self.gradients.mark(slot, gradient is not None)
            self.gradients.bring_back(unit)
            if unit.gradient is None:
                unit.gradient = self._mesh.world.empty(unit.shard_numel, unit.wide_dtype).zero_()
            shard = slot.of_shard(unit.gradient)
            flat = shard.new_zeros(slot.record.numel)
            if gradient is not None:
                slot.record.shaped(flat).copy_(gradient)
            flat = slot.part_of(flat)
            # What was only read keeps its exact bits.
            shard.copy_(
                torch.where(flat[slot.own] == shard / divisor, shard, flat[slot.own] * divisor)
            )

    def _check_same_edits(self, shown: dict[Slot, Tensor | None]) -> None:
        sums = [_checksum(gradient) for gradient in shown.values()]
        everyones = zip(*self._mesh.roll.share_json(sums), strict=True)
        differing = [
            s.record.name for s, seen in zip(shown, everyones, strict=True) if len(set(seen)) > 1
        ]
        if differing:
            raise agreed(
                MismatchError(
                    f"The ranks edited the gradient of {listing(differing)} differently. "
                    "`.grad` is the gradient over all ranks, so each must make the same edit."
                )
            )


def _checksum(gradient: Tensor | None) -> int | None:
    return None if gradient is None else int(gradient.float().view(torch.int32).sum())
