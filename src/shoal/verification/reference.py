"""The plain run: one model, the whole batch, and no code of the engine's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shoal.config import Config
from shoal.data.batches import count_rows, split, to_device, weigher
from shoal.data.random_state import borrowed_generators
from shoal.engine import StepResult
from shoal.precision import DTYPES
from shoal.verification.report import Difference

Tensors = dict[str, Tensor]

_LEAST = {"loss": 1e-5, "gradient": 1e-4, "buffer": 1e-4, "weight": 1e-3}  # that is allowed
_MARGIN = 10  # times what rounding alone does to the plain run
_NEGLIGIBLE = 1e-3  # of the mean size of an element: a smaller gradient may be all rounding
_MOST_NOISE = 0.05
_SENSITIVE = "Rounding alone moves the gradient by over 5%, so a fault could hide. Verify in fp32."
_JITTER = 1e-6  # a few units in fp32's last place


@dataclass(frozen=True)
class Step:
    """What the engine did with a batch."""

    result: StepResult
    gradients: Tensors
    applied: Tensors  # the same, after the optimizers' own hooks
    state: Tensors  # afterwards


class Reference:
    def __init__(
        self,
        models: tuple[nn.Module, nn.Module],
        optimizers: list[Any],
        loss_fn: Callable[..., Any],
        config: Config,
    ) -> None:
        """The second model is a spare, for runs that must leave no trace on the first."""
        self.differences: dict[tuple[str, str], Difference] = {}
        self.notes: list[str] = []
        (self.model, self._spare), self._optimizers = models, optimizers
        self._loss_fn, self._config = loss_fn, config
        self._device, self._steps = next(self.model.parameters()).device, 0
        for optimizer in optimizers:
            optimizer._optimizer_step_pre_hooks.clear()  # `applied` has been through them

    def follow(self, batch: Any, step: Step) -> None:
        """Compare one step. The plain optimizer then takes the engine's gradients.

        Given its own, Adam would turn the sign of one that is only rounding into a whole step.
        """
        self._steps += 1
        with borrowed_generators(self._device):
            batch = to_device(batch, self._device)
            rough = self._run(self._rounded(), batch, DTYPES[self._config.precision])
            exact = self._run(self.model, batch, None)
            self._compare("loss", {"": step.result.loss}, {"": exact[0]}, {"": rough[0]})
            self._compare("buffer", *map(self._buffers_in, (step.state, *self._states())))
            if not step.result.skipped:
                self._compare("gradient", step.gradients, exact[1], rough[1])
                norm = _total_norm(step.applied)
                self._note("norm", "", abs(float(step.result.grad_norm) - norm) / (norm or 1), 1e-3)
            elif math.isfinite(_total_norm(exact[1])):
                self._note("gradient", "", math.inf, _LEAST["gradient"])
                self.notes.append(
                    f"The engine skipped step {self._steps}, and plain torch did not."
                )
            failed = any(each.excess > 1 for each in self.differences.values())
            if failed and set(self.notes) <= {_SENSITIVE}:
                self._explain(batch)
        if not step.result.skipped:
            self._update(step.applied, step.state)
        self.model.load_state_dict(step.state)

    def _states(self) -> tuple[Tensors, Tensors]:
        return self.model.state_dict(), self._spare.state_dict()

    def _buffers_in(self, state: Tensors) -> Tensors:
        names = (name for name, _ in self.model.named_buffers() if name in state)
        return {
            name: state[name].to(self._device, torch.float64).nan_to_num(0, 0, 0) for name in names
        }

    def _copy(self) -> nn.Module:
        self._spare.load_state_dict(self.model.state_dict())
        return self._spare

    def _run(
        self, model: nn.Module, batch: Any, dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensors]:
        model.zero_grad()
        narrow = torch.autocast(self._device.type, dtype, enabled=dtype is not None)
        with narrow, borrowed_generators(self._device):  # other draws would pass for rounding
            loss = weigher(batch)(self._loss_fn(model, batch))[0]
        loss.backward()
        named = model.named_parameters()
        return loss.detach(), {name: e.grad.to_dense() for name, e in named if e.grad is not None}

    @torch.no_grad()
    def _rounded(self) -> nn.Module:
        """A copy that differs by rounding, which shows how much of that the model amplifies."""
        model = self._copy()
        for weight in (each for each in model.parameters() if each.is_floating_point()):
            jitter = max(_JITTER, torch.finfo(weight.dtype).eps)
            weight.mul_(1 + jitter * torch.randn_like(weight))
        return model

    @torch.no_grad()
    def _update(self, gradients: Tensors, weights: Tensors) -> None:
        named = dict(self.model.named_parameters())
        muons = (each for each in self._optimizers if "Muon" in type(each).__name__)  # in 16 bits
        coarse = {e for muon in muons for group in muon.param_groups for e in group["params"]}
        before = {name: each.clone() for name, each in named.items()}
        for name, parameter in named.items():
            parameter.grad = gradients[name].to(parameter) if name in gradients else None
        if self._config.clip_norm:
            nn.utils.clip_grad_norm_(named.values(), self._config.clip_norm)
        for optimizer in self._optimizers:
            optimizer.step()
        for name, parameter in named.items():
            theirs, change = weights[name].to(parameter), _norm(parameter - before[name])
            last_places = 4 * torch.finfo(parameter.dtype).eps * _norm(parameter) if change else 0
            size = _norm(theirs - parameter) / (change or _norm(parameter) or 1)
            allowed = (3e-2 if parameter in coarse else _LEAST["weight"]) + last_places / (
                change or 1
            )
            self._note("weight", name, size, allowed)

    def _compare(self, kind: str, found: Tensors, exact: Tensors, rough: Tensors) -> None:
        total = _total_norm(exact)
        typical = total / (sum(each.numel() for each in exact.values()) or 1) ** 0.5
        errors = {name: _norm(each - rough.get(name, 0)) for name, each in exact.items()}
        noise = math.hypot(*errors.values())
        if noise > _MOST_NOISE * total and kind == "gradient" and _SENSITIVE not in self.notes:
            self.notes.append(_SENSITIVE)
        for name in exact.keys() ^ found.keys():  # even zeros would move a weight, by its decay
            self._note(kind, name, math.inf, _LEAST[kind])
        for name, wanted in ((name, each) for name, each in exact.items() if name in found):
            scale = _norm(wanted) + _NEGLIGIBLE * typical * wanted.numel() ** 0.5 or 1.0
            rounding = max(errors[name] / scale, noise / (total or 1))
            size = _norm(wanted - found[name].to(wanted)) / scale
            narrow = DTYPES[self._config.precision]
            least = torch.finfo(narrow).eps if narrow else _LEAST[kind]
            self._note(kind, name, size, least + (3 if narrow else _MARGIN) * rounding)

    def _note(self, kind: str, name: str, size: float, allowed: float) -> None:
        """A place's first failure stands, since later ones may follow from it."""
        new = Difference(kind, name, self._steps, size, allowed)
        old = self.differences.get((kind, name))
        if old is None or (old.excess <= 1 and new.excess > old.excess):
            self.differences[kind, name] = new

    @torch.no_grad()
    def _explain(self, batch: Any) -> None:
        def loss_of(part: Any) -> tuple[float, float]:
            loss, weight = weigher(part)(self._loss_fn(self._copy(), part))
            return float(loss) if weight else 0.0, weight

        whole, again = loss_of(batch)[0], loss_of(batch)[0]
        if abs(whole - again) > _LEAST["loss"] * abs(whole):
            self.notes.append(
                "The plain model gives another loss each time, so it draws random numbers that "
                "verify could not turn off. Have make_model turn them off, or call eval()."
            )
            return
        norms = nn.modules.batchnorm._BatchNorm
        if count_rows(batch) < 2 or any(
            isinstance(e, norms) and e.training for e in self.model.modules()
        ):
            return
        halves = [*map(loss_of, split(batch, 2))]
        mean = sum(loss * weight for loss, weight in halves) / sum(weight for _, weight in halves)
        if abs(whole - mean) > 10 * _LEAST["loss"] * abs(whole):
            self.notes.append(
                f"In plain PyTorch too, the batch's loss is {whole:.6g}, and that of its halves "
                f"{mean:.6g}. So the model or the loss mixes rows, or loss_fn returns a wrong "
                "weight, and no layout that divides the batch can equal one process."
            )


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.double()))


def _total_norm(tensors: Tensors) -> float:
    return math.hypot(*map(_norm, tensors.values()))
