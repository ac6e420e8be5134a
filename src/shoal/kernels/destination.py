"""How a kernel learns where to write a weight's gradient, and so avoids a temporary and a copy."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """Where `multiple` times a gradient goes."""

    buffer: Tensor
    is_empty: bool  # it holds garbage, to be overwritten rather than added to
    multiple: float

    def put(self, gradient: Tensor) -> None:
        if self.is_empty:
            torch.mul(gradient, self.multiple, out=self.buffer)
        else:
            self.buffer.add_(gradient, alpha=self.multiple)


Write = Callable[[Place], None]

# Called in backward, and runs the write then or later. False means that it will not, and that the
# gradient must be returned to autograd as usual.
Destination = Callable[[Write], bool]

# Called in forward: the destination of a weight, or None for one that kernels must leave alone.
Destinations = Callable[[Tensor], Destination | None]


def to_autograd(write: Write) -> bool:
    """The destination of a weight that is made from parameters, as a masked one is."""
    return False


SMALLEST_WEIGHT = 1 << 16  # elements; below it a Python backward costs more than it saves
