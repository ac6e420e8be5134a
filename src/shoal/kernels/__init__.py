"""Faster CPU forms of the operations that read weights. They differ from torch's by rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.embedding import embedding
from shoal.kernels.linear import addmm, linear

# Takes `Destinations`, then the operation's own arguments. None leaves the work to torch.
Kernel = Callable[..., Tensor | None]


def kernels_for(device: torch.device, choice: str) -> dict[Callable[..., Any], Kernel]:
    if device.type != "cpu" or choice == "stock":
        return {}
    return {F.linear: linear, torch.addmm: addmm, F.embedding: embedding}
