"""Module hooks that belong to one model only."""

from collections.abc import Callable
from typing import Any

import torch


class Hook:
    """Calls `action`, and does nothing in a copy of the model, which is an ordinary model."""

    def __init__(self, action: Callable[[], object] | None = None) -> None:
        self._action = action

    @torch._disable_dynamo
    def __call__(self, *_: Any) -> None:
        if self._action is not None:
            self._action()

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
