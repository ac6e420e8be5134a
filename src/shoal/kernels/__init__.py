"""Faster CPU forms of some operations. They differ from torch's by rounding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.config import Config
from shoal.kernels.attention import FastAttention
from shoal.kernels.cross_entropy import stock_cross_entropy, summed_cross_entropy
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


def kernels_for(device: torch.device, config: Config, deferring: bool) -> Kernels:
    """`deferring`: the schedule puts off weights' gradients, as only these kernels can."""
    tuned = device.type == "cpu" and config.kernels == "auto"
    linear = Linear(onednn=tuned and mkl_is_slow())
    table: dict[Callable[..., Any], Kernel] = {F.linear: linear.linear, torch.addmm: linear.addmm}
    table = table | {F.embedding: embedding} if tuned else table if deferring else {}
    loss = torch.compile(stock_cross_entropy) if config.compile else summed_cross_entropy
    return Kernels(table, Head(linear, loss))


def activation_kernels(device: torch.device, config: Config) -> AbstractContextManager[object]:
    """For the operations that do not. It sees every operation, so it is on only where it pays."""
    wanted = device.type == "cpu" and (config.kernels, config.precision) == ("auto", "bf16")
    return FastAttention() if wanted and not config.compile and mkl_is_slow() else nullcontext()
