"""DeepSpeed's optimizers, under its names and with its defaults."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, optim

from shoal.errors import ConfigError

Parameters = Iterable[Any]


def FusedAdam(
    params: Parameters,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
) -> optim.Optimizer:
    """Torch's own class, which the engine fuses and shards by slices."""
    if not bias_correction:
        raise ConfigError("Shoal lacks Adam without bias_correction.")
    kind = optim.AdamW if adam_w_mode else optim.Adam
    return kind(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, amsgrad)


def DeepSpeedCPUAdam(
    model_params: Parameters,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    adamw_mode: bool = True,
    fp32_optimizer_states: bool = True,
) -> optim.Optimizer:
    """Where the state lives is the config's choice."""
    options = bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
    return FusedAdam(model_params, lr, *options)


class _Stepping(optim.Optimizer):
    def _with_gradients(self, *moments: str) -> Iterator[tuple[Tensor, Any, dict[str, Any]]]:
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[parameter]):
                    state.update({name: torch.zeros_like(parameter) for name in moments})
                yield parameter, state, group


class Lamb(_Stepping):
    """You and others, 2020. As in DeepSpeed, the bias correction scales the whole update."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        switches = {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        limits = {"max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults | switches | limits)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, state, group in self._with_gradients("exp_avg", "exp_avg_sq"):
            (first, second), eps, rate = group["betas"], group["eps"], group["lr"]
            state["step"] = step = int(state.get("step", 0)) + 1
            state["exp_avg"].lerp_(weight.grad, 1 - first)
            squares = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second)  # type: ignore[union-attr]
            root = (squares + eps).sqrt_() if group["eps_inside_sqrt"] else squares.sqrt().add_(eps)
            update = (state["exp_avg"] / root).add_(weight, alpha=group["weight_decay"])
            sizes = weight.norm(), update.norm()
            trust = (sizes[0] / sizes[1]).clamp(group["min_coeff"], group["max_coeff"])
            if group["bias_correction"]:
                rate *= (1 - second**step) ** 0.5 / (1 - first**step)
            weight.addcmul_(update, trust.where((sizes[0] > 0) & (sizes[1] > 0), 1), value=-rate)


class Lion(_Stepping):
    """Chen and others, 2023."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, state, group in self._with_gradients("exp_avg"):
            direction = state["exp_avg"].lerp(weight.grad, 1 - group["betas"][0]).sign_()
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            state["exp_avg"].lerp_(weight.grad, 1 - group["betas"][1])
