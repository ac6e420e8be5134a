"""Which parameters compute in 16 bits, and the loss scale that fp16 needs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shoal.config import Config, LossScaling
from shoal.hooks import Handle, around
from shoal.kernels import activation_kernels
from shoal.structure import ROOT, Record, select

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# Their kernels refuse fp32 inputs or statistics beside 16-bit parameters.
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def assign_dtypes(
    model: nn.Module, records: list[Record], config: Config, device: torch.device
) -> None:
    """Set each record's compute dtype. Under "fp32" a parameter computes as it came."""
    dtype = DTYPES[config.precision]
    marked = {id(each) for group in select(model, config.keep_fp32, "keep_fp32") for each in group}
    marked |= {id(each) for each in model.parameters() if vars(each).get("keep_fp32")}
    if dtype is not None:
        marked |= _marked_by_model(model, dtype)
    norms = {
        id(parameter): isinstance(module, nn.LayerNorm | nn.GroupNorm)
        for module in model.modules()
        if isinstance(module, _NORMS)
        for parameter in module.parameters(recurse=False)
    }
    for record in records:
        if not record.dtype.is_floating_point:
            continue
        if id(record.parameter) in marked:
            record.compute_dtype = torch.promote_types(record.dtype, torch.float32)
            record.widens_inputs = True
        elif dtype is not None and id(record.parameter) in norms:
            record.compute_dtype = torch.float32
            # Only the CPU's layer and group norms take 16-bit inputs beside fp32 weights.
            record.widens_inputs = device.type != "cpu" and norms[id(record.parameter)]
            record.block = ROOT  # one small exchange for all of them, not one for each block
        elif dtype is not None:
            record.compute_dtype = dtype


def _marked_by_model(model: nn.Module, dtype: torch.dtype) -> set[int]:
    """Transformers models list what must stay fp32: one list for fp16, a strict one for both."""
    lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (dtype == torch.float16)
    parts = {part for name in lists for part in getattr(model, name, None) or ()}
    return {
        id(parameter)
        for name, parameter in model.named_parameters()
        if any(f".{part}." in f".{name}." for part in parts)
    }


class Compute:
    """The setting that a model runs in, in engine calls and in a bare `model(...)` alike.

    Autocast lets fp32 inputs and buffers meet 16-bit weights.
    """

    def __init__(self, model: nn.Module, config: Config, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        self._dtype = DTYPES[config.precision]
        self._wanted = self._dtype is not None

    def install(self) -> Sequence[Handle]:
        return around(self._model, self) if self._wanted else []

    def __call__(self) -> ExitStack:
        stack = ExitStack()
        if self._wanted:
            stack.enter_context(torch.autocast(self._device.type, self._dtype, cache_enabled=False))
            if not torch._C._is_torch_function_mode_enabled():
                stack.enter_context(activation_kernels(self._device, self._config))
        return stack

    def for_reruns(self) -> AbstractContextManager[object]:
        """What a checkpoint does not restore by itself."""
        return activation_kernels(self._device, self._config) if self._wanted else nullcontext()

    @contextmanager
    def paused(self) -> Iterator[None]:
        wanted, self._wanted = self._wanted, False
        try:
            yield
        finally:
            self._wanted = wanted


class LossScale:
    """Keeps fp16 gradients in range."""

    def __init__(self, wanted: float | LossScaling | None) -> None:
        self._rule = None if isinstance(wanted, int | float) else wanted or LossScaling()
        self.value = float(self._rule.initial if self._rule else wanted)  # type: ignore[arg-type]
        self.good_steps = self.overflows = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        self.overflows += overflowed
        if (rule := self._rule) is None:
            return
        if overflowed and self.overflows >= rule.hysteresis:
            self.value = max(self.value / 2, rule.minimum)
        elif not overflowed and self.good_steps % rule.window == 0:
            self.value, self.overflows = self.value * 2, 0
        elif not overflowed and rule.consecutive:
            self.overflows = 0

    def state(self) -> dict[str, float]:
        return {"value": self.value, "good_steps": self.good_steps, "overflows": self.overflows}

    def resume(self, state: dict[str, Any]) -> None:
        if self._rule:
            self.value, self.good_steps = state["value"], state["good_steps"]
            self.overflows = state.get("overflows", 0)
