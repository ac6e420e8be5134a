"""Linear layers: gradients written in place, now or later, and oneDNN where it beats the BLAS."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.errors import ShoalError
from shoal.kernels.destination import SMALLEST_WEIGHT, Destination, Destinations, Place

_PIECE = 1 << 20  # elements of a weight gradient made at a time, so that they stay in the cache
_FEWEST_ROWS = 8  # with fewer, packing the weight costs oneDNN more than it gains


@dataclass(frozen=True)
class Linear:
    onednn: bool

    def linear(
        self, destinations: Destinations, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor | None:
        return self._apply(destinations(weight), input, weight, bias, outputs_first=True)

    def addmm(self, destinations: Destinations, *args: Any, **kwargs: Any) -> Tensor | None:
        """The form that GPT-2's layers use."""
        if kwargs or len(args) != 3 or args[1].dim() != 2:
            return None
        bias, inputs, weight = args
        return self._apply(destinations(weight), inputs, weight, bias, outputs_first=False)

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        # oneDNN falls back on a reference loop for any other strides.
        if self._uses_onednn(left) and (right.is_contiguous() or right.t().is_contiguous()):
            bias = bias if bias is None else bias.contiguous()
            return torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)

    def product_into(self, left: Tensor, right: Tensor, versions: int, place: Place) -> None:
        if left._version + right._version != versions:
            raise ShoalError(
                "A custom backward changed in place a tensor that a weight's deferred gradient "
                "needs. Use Config(schedule='1f1b')."
            )
        if not self._uses_onednn(left):
            place.buffer.addmm_(left, right, beta=0 if place.is_empty else 1, alpha=place.multiple)
            return
        right, rows = right.contiguous(), max(_PIECE // right.shape[1], 256)
        for piece, factor in zip(place.buffer.split(rows), left.split(rows), strict=True):
            place._replace(buffer=piece).put(self.product(factor, right))

    def _uses_onednn(self, left: Tensor) -> bool:
        usable = left.dtype == torch.float32 and min(left.shape) >= _FEWEST_ROWS
        return self.onednn and usable and not torch.is_grad_enabled()

    def _apply(
        self,
        destination: Destination | None,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        outputs_first: bool,
    ) -> Tensor | None:
        if destination is None or weight.dim() != 2 or weight.numel() < SMALLEST_WEIGHT:
            return None
        outputs, width = weight.shape if outputs_first else reversed(weight.shape)
        operand = operand_for(weight, inputs, bias, outputs)
        if operand is None or operand.shape[-1:] != (width,):
            return None
        rows = operand.reshape(-1, width)
        result = _Linear.apply(rows, weight, bias, outputs_first, destination, self)
        return result.view(*operand.shape[:-1], outputs)


def operand_for(weight: Tensor, inputs: Tensor, bias: Tensor | None, outputs: int) -> Tensor | None:
    """A layer's input as autocast would give it. None for anything unusual, or in error."""
    if type(inputs) is not Tensor or inputs.is_nested or inputs.layout != torch.strided:
        return None
    if not inputs.numel() or inputs.device != weight.device:
        return None
    if not weight.is_floating_point() or weight.layout != torch.strided:
        return None
    if torch.is_autocast_enabled(weight.device.type):
        if torch.get_autocast_dtype(weight.device.type) != weight.dtype:
            return None
        inputs = inputs.to(weight.dtype) if inputs.dtype == torch.float32 else inputs
    if bias is not None and (bias.shape, bias.dtype) != ((outputs,), weight.dtype):
        return None
    return inputs if inputs.dtype == weight.dtype else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        outputs_first: bool,
        destination: Destination,
        kernel: Linear,
    ) -> Tensor:
        needs_rows, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        ctx.outputs_first, ctx.destination, ctx.kernel = outputs_first, destination, kernel
        return kernel.product(rows, weight.t() if outputs_first else weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), kernel = ctx.saved_tensors, ctx.kernel
        of_rows = of_weight = of_bias = None
        with DisableTorchFunctionSubclass(), torch.autocast(gradient.device.type, enabled=False):
            if weight is not None:
                of_rows = kernel.product(gradient, weight if ctx.outputs_first else weight.t())
            if rows is not None:
                left, right = (gradient.t(), rows) if ctx.outputs_first else (rows.t(), gradient)
                write = partial(kernel.product_into, left, right, left._version + right._version)
                if not ctx.destination(write):
                    of_weight = kernel.product(left, right)
            if ctx.needs_input_grad[2]:
                of_bias = gradient.sum(0)
        return of_rows, of_weight, of_bias, None, None, None
