"""The 2-D convolutions at which torch is slow: pointwise ones, and wide ones on few pixels."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.kernels.destination import SMALLEST_WEIGHT, Destination, Destinations, Place
from shoal.kernels.linear import Linear, operand_for

_ONES, _ZEROS = (1, 1), (0, 0)


@dataclass(frozen=True)
class Convolution:
    linear: Linear

    def conv2d(self, destinations: Destinations, *args: Any, **kwargs: Any) -> Tensor | None:
        """The form that `nn.Conv2d` uses, with padding in numbers."""
        if kwargs or len(args) != 7 or not all(_is_pair(each) for each in args[3:6]):
            return None
        inputs, weight, bias, stride, padding, dilation, groups = args
        if (destination := destinations(weight)) is None or weight.dim() != 4:
            return None
        if (inputs := operand_for(weight, inputs, bias, len(weight))) is None or inputs.dim() != 4:
            return None
        if (dilation, groups, inputs.shape[1]) != (_ONES, 1, weight.shape[1]) or min(stride) < 1:
            return None
        if self.linear.onednn and weight.dtype == torch.float32 and weight.shape[2:] == _ONES:
            # Dilating a point changes nothing, but keeps torch from giving small batches to MKL.
            return F.conv2d(inputs, weight, bias, stride, padding, 2)
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return None
        sides = zip(inputs.shape[2:], weight.shape[2:], stride, padding, strict=True)
        pixels = len(inputs) * math.prod((n + 2 * pad - k) // by + 1 for n, k, by, pad in sides)
        if pixels > len(weight) or weight.numel() < SMALLEST_WEIGHT:
            return None  # the patches would be larger than the weight
        if not weight.is_contiguous(memory_format=torch.channels_last):
            return None  # they would be slow to cut out
        return _Convolution.apply(inputs, weight, bias, stride, padding, destination, self.linear)


class _Convolution(torch.autograd.Function):
    """The weight's gradient is that of a linear layer on the input's patches."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: tuple[int, int],
        padding: tuple[int, int],
        destination: Destination,
        linear: Linear,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.steps, ctx.destination, ctx.linear = (stride, padding), destination, linear
        return F.conv2d(inputs, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed, of_weight = ctx.saved_tensors, ctx.needs_input_grad, None
        with DisableTorchFunctionSubclass(), torch.autocast("cpu", enabled=False):
            settings = None, *ctx.steps, _ONES, False, _ZEROS, 1, (needed[0], False, False)
            of_inputs = torch.ops.aten.convolution_backward(gradient, inputs, weight, *settings)[0]
            rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
            if needed[1]:
                patches = _patches(inputs, weight.shape[2:], *ctx.steps)
                versions = rows._version + patches._version
                write = partial(ctx.linear.product_into, rows.t(), patches, versions)
                if not ctx.destination(lambda place: write(_as_matrix(place))):
                    matrix = ctx.linear.product(rows.t(), patches)
                    of_weight = matrix.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
            return of_inputs, of_weight, rows.sum(0) if needed[2] else None, None, None, None, None


def _patches(
    inputs: Tensor, size: torch.Size, stride: tuple[int, int], padding: tuple[int, int]
) -> Tensor:
    """A row for each output pixel, in the order of a channels-last weight."""
    padded = F.pad(inputs.permute(0, 2, 3, 1), (0, 0, *[padding[1]] * 2, *[padding[0]] * 2))
    windows = padded.unfold(1, size[0], stride[0]).unfold(2, size[1], stride[1])
    return windows.permute(0, 1, 2, 4, 5, 3).reshape(-1, size.numel() * inputs.shape[1])


def _as_matrix(place: Place) -> Place:
    return place._replace(buffer=place.buffer.permute(0, 2, 3, 1).view(len(place.buffer), -1))


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2
