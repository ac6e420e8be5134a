"""Runs a block again in backward, as it ran the first time, and with no second effect."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from shoal.activations.products import Products
from shoal.data.random_state import borrowed_generators, random_state, set_random_state
from shoal.errors import ShoalError
from shoal.hooks import swapped
from shoal.structure import has_cached, is_cache

Setting = Callable[[], AbstractContextManager[object]]


class Rerun:
    """One call of a block. Autograd is given its first tensor to keep, and this keeps the rest."""

    def __init__(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        setting: Setting,
        device: torch.device,
        selective: bool,
    ) -> None:
        self._block, self._forward, self._setting, self._device = block, forward, setting, device
        self._products = Products() if selective else None
        self._generators = random_state(device)
        self._buffers = [
            (module._buffers, name, buffer.clone())
            for module in block.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.dim() <= 2  # the rest are masks, which are large and constant
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        tensors = {key: each for key, each in arguments.items() if isinstance(each, Tensor)}
        self._given = [key for key in list(tensors)[:1] if type(tensors[key]) is Tensor]
        given = [arguments[key] for key in self._given]
        self._first: dict[int | str, Any] | None = arguments
        self._later: dict[int | str, Any] = {
            key: None if key in self._given else self._as_it_is(value)
            for key, value in arguments.items()
        }
        self._versions = [(t, t._version) for t in tree_leaves(self._later) if type(t) is Tensor]
        return checkpoint(self._run, *given, use_reentrant=False, preserve_rng_state=False)

    def _run(self, *given: Tensor) -> Any:
        arguments, self._first = self._first, None
        again = arguments is None
        if arguments is None:
            arguments = self._arguments_again() | dict(zip(self._given, given, strict=True))
        # A block that checkpoints itself would otherwise run three times.
        own = [(vars(self._block), "gradient_checkpointing", False)]
        with (
            self._as_before() if again else nullcontext(),
            swapped(own if getattr(self._block, "gradient_checkpointing", False) else []),
            self._setting(),
            self._products.during_run() if self._products else nullcontext(),
        ):
            positional = [value for key, value in arguments.items() if isinstance(key, int)]
            named = {key: value for key, value in arguments.items() if isinstance(key, str)}
            return self._forward(*positional, **named)

    def _arguments_again(self) -> dict[int | str, Any]:
        if any(tensor._version != then for tensor, then in self._versions):
            raise ShoalError(
                f"An input of a {type(self._block).__name__} was changed in place after its "
                "forward pass, so that cannot be recomputed."
            )
        return {key: self._as_it_is(value) for key, value in self._later.items()}

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        buffers = [(table, name, old.clone()) for table, name, old in self._buffers]
        with borrowed_generators(self._device), swapped(buffers):
            set_random_state(self._generators, self._device)
            yield

    def _as_it_is(self, value: Any) -> Any:
        """What is added to a list, or to a cache of keys and values, must be gone next time."""
        if type(value) in (list, tuple):
            return type(value)(map(self._as_it_is, value))
        if type(value) is dict:
            return {key: self._as_it_is(each) for key, each in value.items()}
        if not is_cache(value):
            return value
        if not has_cached(self._block, value):
            return None
        with _SharingTensors():
            return copy.deepcopy(value)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
