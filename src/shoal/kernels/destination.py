"""How a kernel learns where to write a weight's gradient, and so avoids a temporary and a copy."""

from collections.abc import Callable

from torch import Tensor

# Called in backward: the gradient's buffer, and whether it holds nothing yet. None means that
# the gradient must be returned to autograd as usual.
Destination = Callable[[], tuple[Tensor, bool] | None]

# Called in forward: the destination of a weight, or None for a tensor that is not a parameter.
Destinations = Callable[[Tensor], Destination | None]

SMALLEST_WEIGHT = 1 << 16  # elements; below it a Python backward costs more than it saves
