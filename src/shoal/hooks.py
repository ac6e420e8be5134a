"""Module hooks that belong to one model only."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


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


def around(
    module: nn.Module, context: Callable[[], AbstractContextManager[object]]
) -> list[RemovableHandle]:
    """Run each forward pass of `module` inside `context()`."""
    scopes: list[ExitStack] = []

    def enter() -> None:
        scopes.append(scope := ExitStack())
        scope.enter_context(context())

    def leave() -> None:
        if scopes:  # it is empty if an earlier hook raised
            scopes.pop().close()

    return [
        module.register_forward_pre_hook(Hook(enter), prepend=True),
        module.register_forward_hook(Hook(leave), always_call=True),
    ]
