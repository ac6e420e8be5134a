"""The step: finish the reduction, measure the norm, then skip or clip and update."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from operator import attrgetter, sub
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.optim.lr_scheduler import LRScheduler

from shoal.comm.lane import read_later
from shoal.comm.mesh import Mesh
from shoal.comm.roll import agreed
from shoal.config import Config
from shoal.errors import MismatchError, NonFiniteError, ShoalError, by_rank, listing
from shoal.zero.classes import is_elementwise
from shoal.zero.counts import Counts
from shoal.zero.offload import Parcels
from shoal.zero.optimizers import Optimizers
from shoal.zero.parameter import Custody
from shoal.zero.unit import Slot, Unit, note_changed, squared_norm

_unit_of = attrgetter("unit")


@dataclass(frozen=True)
class StepResult:
    loss: Tensor  # the weighted mean over all ranks and micro-batches
    grad_norm: Tensor  # before clipping
    lr: float  # that the first parameter group used
    skipped: bool  # a gradient was not finite, or no loss had any weight


class Updater:
    def __init__(
        self,
        model: nn.Module,
        custody: Custody,
        optimizers: Optimizers,
        schedulers: Sequence[LRScheduler],
        mesh: Mesh,
        config: Config,
    ) -> None:
        self.steps = 0
        self.is_torn = False  # an update began, and did not end
        self.skipped_in_a_row = 0
        self._model, self._optimizers, self._schedulers = model, optimizers, schedulers
        self._weights, self._accumulation = custody.weights, custody.accumulation
        self._mesh, self._config = mesh, config
        self._parcels = optimizers.store and Parcels(optimizers.store, optimizers)
        self.statistics = _Statistics(model)
        self._scheduled = self._schedule_places()

    def close(self) -> None:
        self._parcels = None

    def progress(self) -> dict[str, Any]:
        scale = self._accumulation.scale
        return {
            "steps": self.steps,
            "skipped_in_a_row": self.skipped_in_a_row,
            "weight_unit": self._accumulation.weight_unit,
            "loss_scale": scale and scale.state(),
        }

    def resume(self, progress: dict[str, Any]) -> None:
        self.steps, self.skipped_in_a_row = progress["steps"], progress["skipped_in_a_row"]
        self._accumulation.weight_unit = self._accumulation.lasting_unit = progress["weight_unit"]
        self.is_torn, self._scheduled = False, self._schedule_places()
        scale, saved = self._accumulation.scale, progress["loss_scale"]
        if scale and saved:
            scale.resume(saved)

    def step(self) -> StepResult:
        """All ranks must have agreed to this."""
        self._check_schedules()
        self._optimizers.run_hooks(after=False)
        rate = self._check_ranks_agree()
        totals = self._accumulation.finish()
        if totals.weight and not totals.used:
            raise agreed(ShoalError("The loss depends on no trainable parameter of this model."))
        divisor = self._accumulation.divisor(totals)
        sums = self._sum_over_ranks(totals.used)
        read_sums = read_later(sums)
        # With the update in its queue, a GPU has work while the host learns the norm.
        ahead = self._mesh.lane.overlaps and self._optimizers.can_skip and not self._parcels
        if ahead and totals.weight:
            self._update(totals.used, self._clipped(sums[0].sqrt() / divisor, divisor).float())
        square, loss_sum = read_sums()
        norm = math.sqrt(square) / divisor
        overflowed = not math.isfinite(norm)
        skipped = overflowed or not totals.weight
        if skipped:
            self.statistics.repair()
            self._count_skip(totals.used, overflowed)
        else:
            if not ahead:
                clipped = self._clipped(
                    torch.tensor(norm, dtype=torch.float64, device="cpu"), divisor
                )
                self._update(totals.used, float(clipped))
            for scheduler in self._schedulers:
                scheduler.step()
            self._scheduled = self._schedule_places()
            self.statistics.remember()
            self.skipped_in_a_row = 0
        if self._accumulation.scale is not None and totals.weight:
            self._accumulation.scale.update(overflowed)
        self._accumulation.clear()
        self._weights.release_all()
        if not skipped:
            self._optimizers.run_hooks(after=True)
        self.steps += 1
        loss = loss_sum / totals.weight if totals.weight else math.nan
        return StepResult(torch.tensor(loss), torch.tensor(norm), rate, skipped)

    def _schedule_places(self) -> list[int]:
        return [getattr(each, "last_epoch", 0) for each in self._schedulers]

    def _check_schedules(self) -> None:
        """A jump may be a state that the user has loaded, but one step is a leftover call."""
        moves = map(sub, self._schedule_places(), self._scheduled)
        if self.steps and 1 in moves:
            raise ShoalError(
                "The engine steps the scheduler that it was given, and something else has too. "
                "Remove scheduler.step(), or do not give the engine the scheduler."
            )

    def _clipped(self, norm: Tensor, divisor: float) -> Tensor:
        """The divisor that also clips, as clip_grad_norm_ does. Not finite if the norm is not."""
        return divisor * ((norm + 1e-6) / (self._config.clip_norm or math.inf)).clamp(min=1)

    def _update(self, used: list[Slot], divisor: float | Tensor) -> None:
        optimizers, units = self._optimizers, list(dict.fromkeys(slot.unit for slot in used))
        self._weights.stand_still()
        optimizers.widen_masters(units)
        self.is_torn = True
        unknown = [each for each in optimizers.all if self._parcels and not is_elementwise(each)]
        counts, by_unit = Counts(unknown), {u: [*slots] for u, slots in groupby(used, _unit_of)}

        def update(some: list[Unit]) -> None:
            slots = [slot for unit in some for slot in by_unit[unit]]
            with counts.one_call([optimizers.pieces[s] for s in slots if s in optimizers.pieces]):
                optimizers.step(
                    slots, divisor, seed=self.steps + sum(u.index << 32 for u in some[:1])
                )
            for slot in slots:
                slot.constrain()
            self._accumulation.gradients.copies.align_masters(optimizers.unknown_units(slots))
            self._weights.cast(some)

        self._parcels.update(units, update) if self._parcels else update(units)
        self._weights.spread(units)
        optimizers.note_published()
        note_changed(used)
        self.is_torn = False

    def _sum_over_ranks(self, used: list[Slot]) -> Tensor:
        """The squared norm of the reduced sums, and the weighted sum of the losses."""
        mesh, replicas = self._mesh, self._mesh.replicas
        counted = [slot for slot in used if slot.unit.is_first_copy(mesh)]
        for slot in used:
            if slot.unit.gradient is not None and slot.unit.square is None:
                slot.mask(slot.unit.gradient)
        sums = mesh.world.empty(2, torch.float64).zero_()
        sums[1] = 0 if mesh.tensor.rank else self._accumulation.loss_sum
        # Replicas hold the same sums, so each measures a share.
        share = slice(replicas.rank, None, replicas.size)
        sums[0] += squared_norm([slot for slot in counted if slot.unit.square is None], share)
        offloaded = dict.fromkeys(slot.unit for slot in counted if slot.unit.square is not None)
        for unit in list(offloaded)[share]:
            sums[0] += unit.square  # type: ignore[arg-type]
        mesh.world.all_reduce(sums)
        return sums

    def _count_skip(self, used: list[Slot], overflowed: bool) -> None:
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row < self._config.max_skipped_steps:
            return
        cause = "Every loss had weight 0; check the labels."
        if overflowed:
            self._weights.stand_still()
            here = (slot for slot in used if slot.unit.is_here)
            mine = [slot.index for slot in here if not math.isfinite(squared_norm([slot]))]
            indices = sorted({index for each in self._mesh.roll.share_json(mine) for index in each})
            names = listing(self._weights.slots[index].record.name for index in indices)
            cause = f"Gradients are not finite: {names}. Check the data, the loss and the rate."
        raise agreed(
            NonFiniteError(f"{self.skipped_in_a_row} steps in a row were skipped. {cause}")
        )

    def check_model(self) -> None:
        """Take in new optimizer groups, and refuse changes that no master has followed."""
        self._optimizers.bind_new_parameters()
        slots = self._weights.by_parameter
        with DisableTorchFunctionSubclass():
            for name, parameter in self._model.named_parameters():
                if (slot := slots.get(id(parameter))) is None:
                    raise ShoalError(
                        f"`{name}` was added or replaced after set-up. Close the engine, change "
                        "the model, and build a new one; or change values with `copy_`."
                    )
                if parameter._version != slot.version:
                    raise ShoalError(
                        f"`{name}` was written by code that bypasses torch's Python API, so the "
                        "change cannot reach its master. Make it inside `engine.gathered()`."
                    )

    def _check_ranks_agree(self) -> float:
        """Returns the first group's rate."""
        settings, roll = self._optimizers.settings, self._mesh.roll
        if len(set(roll.share(zlib.crc32(repr(settings).encode()).to_bytes(4)))) > 1:
            groups = zip_longest(*roll.share_json(settings), fillvalue={})
            group = next(each for each in groups if len(set(map(repr, each))) > 1)
            keys = [
                key for key in group[0] | group[-1] if len({repr(g.get(key)) for g in group}) > 1
            ]
            shown = by_rank({key: each.get(key) for key in keys} for each in group)
            raise agreed(
                MismatchError(
                    f"The optimizers differ ({shown}). Step schedulers and change groups on every "
                    "rank, from values that all ranks share."
                )
            )
        return settings[0]["lr"]


class _Statistics:
    """Batch norm has taken in a bad batch by the time its step is skipped."""

    def __init__(self, model: nn.Module) -> None:
        norms = nn.modules.batchnorm._NormBase
        self._norms = [module for module in model.modules() if isinstance(module, norms)]
        self._good = [buffer.clone() for buffer in self._buffers()]

    def remember(self) -> None:
        if self._good:
            torch._foreach_copy_(self._good, self._buffers())

    def repair(self) -> None:
        for buffer, good in zip(self._buffers(), self._good, strict=True):
            buffer.copy_(torch.where(buffer.isfinite().all(), buffer, good))

    def _buffers(self) -> list[Tensor]:
        pairs = ((norm.running_mean, norm.running_var) for norm in self._norms)
        return [buffer for pair in pairs for buffer in pair if buffer is not None]
