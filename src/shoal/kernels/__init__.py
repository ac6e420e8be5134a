"""Faster CPU forms of some operations. They differ from torch's by rounding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from shoal.config import Config
from shoal.kernels.attention import FastAttention
from shoal.kernels.convolution import Convolution
from shoal.kernels.cross_entropy import stock_cross_entropy, summed_cross_entropy
from shoal.kernels.destination import Destinations, to_autograd
from shoal.kernels.embedding import embedding
from shoal.kernels.head import Head
from shoal.kernels.linear import Linear
from shoal.kernels.processor import mkl_is_slow

# Takes `Destinations`, then the operation's own arguments. None leaves the work to torch.
Kernel = Callable[..., Tensor | None]


@dataclass(frozen=True)
class Kernels:
    """For the operations that read weights."""

    table: dict[Callable[..., Any], Kernel]
    head: Head

    def run(
        self, func: Callable[..., Any], destinations: Destinations, args: Any, kwargs: Any
    ) -> Tensor | None:
        if func not in self.table or _is_transformed():
            return None
        return self.table[func](destinations, *args, **kwargs)


def _is_transformed() -> bool:
    """The kernels have no rules for `torch.func`, or for forward-mode derivatives."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class OnMadeWeights(TorchFunctionMode):
    """Around a layer that reads no parameter, and so would not otherwise meet the kernels."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if all(each is Tensor for each in types):
            result = self._kernels.run(func, lambda weight: to_autograd, args, kwargs)
        return func(*args, **kwargs) if result is None else result


def kernels_for(device: torch.device, config: Config, deferring: bool) -> Kernels:
    """`deferring`: the schedule puts off weights' gradients, as only these kernels can."""
    tuned = device.type == "cpu" and config.kernels == "auto"
    linear = Linear(onednn=tuned and mkl_is_slow())
    table: dict[Callable[..., Any], Kernel] = {F.linear: linear.linear, torch.addmm: linear.addmm}
    if tuned:
        table |= {F.embedding: embedding, F.conv2d: Convolution(linear).conv2d}
    elif not deferring:
        table = {}
    loss = torch.compile(stock_cross_entropy) if config.compile else summed_cross_entropy
    return Kernels(table, Head(linear, loss))


def activation_kernels(device: torch.device, config: Config) -> AbstractContextManager[object]:
    """For the operations that do not. It sees every operation, so it is on only where it pays."""
    wanted = device.type == "cpu" and (config.kernels, config.precision) == ("auto", "bf16")
    return FastAttention() if wanted and not config.compile and mkl_is_slow() else nullcontext()
