"""Tensors whose values are made only if an operation turns out to need them."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_map_only

from shoal.operations import Effect, Operation, StandIn, effect_of, name_of

_NEEDS_THE_GRADIENT = {"register_hook", "retain_grad", "backward", "grad"}


class Lazy(StandIn):
    """Whoever makes one gives it a true place in the graph, through an autograd Function.

    That serves all that takes it as it is, such as other Functions and TorchScript.
    """

    made: Tensor | None = None

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[attr-defined,return-value]

    def make(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def shortcut(cls, func: Operation, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """An operation's result, if that can be had without the values."""
        return None

    def whole(self) -> Tensor:
        if self.made is None:
            with torch.set_grad_enabled(self.requires_grad):
                self.made = self.make()
        return self.made

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return None if self.made is None else self.made.grad

    @classmethod
    def __torch_function__(
        cls, func: Operation, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if effect_of(func) is Effect.BOOKKEEPING and name_of(func) not in _NEEDS_THE_GRADIENT:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (result := cls.shortcut(func, args, kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(Lazy, Lazy.whole, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def values(lazy: Lazy) -> Tensor:
            return (lazy.make() if lazy.made is None else lazy.made).detach()

        args, kwargs = tree_map_only(Lazy, values, (args, kwargs or {}))
        return func(*args, **kwargs)
