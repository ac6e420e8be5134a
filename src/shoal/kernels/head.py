"""A model's last linear layer fused with a cross-entropy, so that the logits never exist whole.

Inside `deferring`, that layer returns `Unmade` logits. A model that does more with them gets them
made after all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.geometry import round_up
from shoal.kernels.linear import Linear
from shoal.lazy import Lazy

_CPU_ROWS, _DEVICE_ROWS = 512, 4096  # at a time; with fewer, the products slow down
_FEWEST_LOGITS = 1 << 22
_ALIGNMENT = 64  # classes; a GPU multiplies an odd number of them far more slowly

_WEIGHT: ContextVar[Tensor | None] = ContextVar("the head's weight", default=None)


@contextmanager
def deferring(weight: Tensor | None) -> Iterator[None]:
    token = _WEIGHT.set(weight)
    try:
        yield
    finally:
        _WEIGHT.reset(token)


def is_deferred(weight: Tensor) -> bool:
    return weight is _WEIGHT.get()


def pays(rows: float, classes: int, width: int, on_cpu: bool) -> bool:
    """With few rows, the weight's gradient, which fusing makes early, is larger than the logits."""
    return rows > max(2 * width, rows_at_a_time(on_cpu)) and rows * classes > _FEWEST_LOGITS


def rows_at_a_time(on_cpu: bool) -> int:
    return _CPU_ROWS if on_cpu else _DEVICE_ROWS


@dataclass(frozen=True)
class Head:
    linear: Linear
    summed_loss: Callable[[Tensor, Tensor, float], Tensor]

    def defer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """Takes `F.linear`'s arguments. None means that the logits are to be made as usual."""
        if not is_deferred(weight) or type(input) is not Tensor:
            return None
        gains = pays(input.shape[:-1].numel(), len(weight), weight.shape[1], input.is_cpu)
        may_be_rerun = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        # The gradients are made before the loss is scaled, which fp16 needs.
        if not gains or may_be_rerun or weight.dtype not in (torch.float32, torch.bfloat16):
            return None
        operands = input.to(weight.dtype), weight, bias
        logits: Any = _Placeholder.apply(*operands)
        vars(logits).update(operands=operands, head=self)
        return logits


class Unmade(Lazy):
    operands: tuple[Tensor, Tensor, Tensor | None]
    head: Head

    def make(self) -> Tensor:
        with deferring(None):
            return F.linear(*self.operands)

    def summed_cross_entropy(self, labels: Tensor, smoothing: float) -> Tensor:
        hidden, weight, bias = self.operands
        rows = hidden.reshape(-1, hidden.shape[-1])
        return _Fused.apply(rows, weight, bias, labels, smoothing, self.head, self.requires_grad)


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.operands = hidden, weight
        return Unmade.shaped((*hidden.shape[:-1], len(weight)), hidden.dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), rows = ctx.operands, gradient.flatten(0, -2)
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return gradient @ weight, rows.t() @ hidden.flatten(0, -2), of_bias


class _Fused(torch.autograd.Function):
    """Forward makes the gradients too, which spares making each piece of the logits twice."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        head: Head,
        trains: bool,
    ) -> Tensor:
        classes, product = len(weight), head.linear.product
        weight, bias = (each if each is None else _padded(each) for each in (weight, bias))  # type: ignore[assignment]
        wanted = [trains and each for each in ctx.needs_input_grad[:3]]
        of_rows = torch.empty_like(rows) if wanted[0] else None
        of_weight, of_bias = (
            torch.zeros_like(each, dtype=torch.float32) if wants else None  # type: ignore[arg-type]
            for each, wants in zip((weight, bias), wanted[1:], strict=True)
        )
        total, size = rows.new_zeros((), dtype=torch.float32), rows_at_a_time(rows.is_cpu)
        with torch.autocast(rows.device.type, enabled=False):
            for piece in (slice(start, start + size) for start in range(0, len(rows), size)):
                logits = product(rows[piece], weight.t(), bias).requires_grad_(trains)
                with torch.set_grad_enabled(trains):
                    real = logits[:, :classes] if logits.shape[1] > classes else logits
                    loss = head.summed_loss(real, labels[piece], smoothing)
                total += loss
                if trains:
                    (gradient,) = torch.autograd.grad(loss, logits)
                    del logits, real, loss
                if of_rows is not None:
                    of_rows[piece] = product(gradient, weight)
                if of_weight is not None:
                    of_weight += product(gradient.t(), rows[piece])
                if of_bias is not None:
                    of_bias += gradient.sum(0, dtype=torch.float32)
        ctx.save_for_backward(
            of_rows, *(e if e is None else e[:classes] for e in (of_weight, of_bias))
        )
        ctx.dtype = rows.dtype
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [
            each
            if each is None
            else torch.mul(each, gradient, out=each.new_empty(each.shape, dtype=ctx.dtype))
            for each in ctx.saved_tensors
        ]
        return *scaled, None, None, None, None


def _padded(parameter: Tensor) -> Tensor:
    """Its values as an ordinary tensor, which gathers them if they are absent."""
    values = parameter.detach()
    with DisableTorchFunctionSubclass():
        extra = 0 if values.is_cpu else round_up(len(values), _ALIGNMENT) - len(values)
        return F.pad(values, (0, 0) * (values.dim() - 1) + (0, extra)) if extra else values.detach()
