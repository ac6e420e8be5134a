"""Ways to step into a model's passes, none of which a copy of the model inherits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal.errors import ShoalError

Swap = tuple[dict[str, Any], str, Any]  # a table of a module, a key, and a value for it


class Handle(Protocol):
    def remove(self) -> None: ...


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


class _Wrapped:
    def __init__(self, owner: object, name: str, call: Callable[..., Any]) -> None:
        self.__wrapped__ = getattr(owner, name)  # Transformers reads its signature
        self._table, self._name, self._call = vars(owner), name, call
        self._was_own = name in self._table

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unchanged, (self.__wrapped__,)

    def remove(self) -> None:
        del self._table[self._name]
        self._table.update({self._name: self.__wrapped__} if self._was_own else {})


def _unchanged(value: Any) -> Any:
    return value


def wrap_method(owner: object, name: str, call: Callable[..., Any]) -> Handle:
    """The method becomes `call(method, ...)`. Remove the handles in reverse order."""
    vars(owner)[name] = wrapped = _Wrapped(owner, name, call)
    return wrapped


def wrap_forward(module: nn.Module, call: Callable[..., Any]) -> Handle:
    return wrap_method(module, "forward", call)


@contextmanager
def swapped(swaps: list[Swap]) -> Iterator[None]:
    before = [(table, key, key in table, table.get(key)) for table, key, _ in swaps]
    for table, key, value in swaps:
        table[key] = value
    try:
        yield
    finally:
        for table, key, existed, value in before:
            if existed:
                table[key] = value
            else:
                table.pop(key, None)


def pack_plain(tensor: Tensor) -> tuple[Tensor, int]:
    """What autograd does with a saved tensor where no hooks are set."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach(), tensor._version


def unpack_plain(saved: tuple[Tensor, int], name: str = "A tensor") -> Tensor:
    if saved[0]._version != saved[1]:
        raise ShoalError(
            f"{name} that backward needs has been modified by an inplace operation, or by a step, "
            "since the forward pass."
        )
    return saved[0]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def parameter_swaps(model: nn.Module, stand_ins: dict[int, Tensor]) -> list[Swap]:
    """`stand_ins` go by the id of the parameter."""
    return [
        (module._parameters, name, stand_ins[id(parameter)])
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if id(parameter) in stand_ins
    ]
