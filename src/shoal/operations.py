"""What a torch operation does with its operands, for tensor classes that see every operation."""

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

Operation = Callable[..., Any]


class StandIn(Tensor):
    """It has no true values. An operation on one is its own to run, whatever else takes part."""


class Effect(Enum):
    BOOKKEEPING = auto()  # needs no values
    READ = auto()
    EDIT = auto()
    RESHAPE = auto()  # in place
    ASSIGN = auto()  # p.data = ...
    IGNORED = auto()


_NAMED_EFFECTS = {
    name: effect
    for effect, names in {
        Effect.BOOKKEEPING: """size dim ndimension numel nelement element_size get_device __len__
            is_floating_point is_complex is_signed is_inference requires_grad_ register_hook
            register_post_accumulate_grad_hook retain_grad backward grad __dir__ detach_
            empty_like zeros_like ones_like new_empty new_zeros new_ones new_full new_tensor
            _has_compatible_shallow_copy_type""",
        Effect.EDIT: """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__
            __imod__ __ipow__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__""",
        Effect.RESHAPE: """set_ resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ t_ transpose_
            swapaxes_ swapdims_ share_memory_""",
        Effect.IGNORED: "_cudnn_rnn_flatten_weight",  # it would move weights out of their unit
    }.items()
    for name in names.split()
}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}


def name_of(func: Operation) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


@functools.lru_cache(maxsize=4096)
def effect_of(func: Operation) -> Effect:
    name = name_of(func)
    if name in ("__get__", "__set__"):
        if getattr(getattr(func, "__self__", None), "__name__", "") not in _VALUE_PROPERTIES:
            return Effect.BOOKKEEPING
        return Effect.READ if name == "__get__" else Effect.ASSIGN
    in_place = name.endswith("_") and not name.endswith("__")
    return _NAMED_EFFECTS.get(name, Effect.EDIT if in_place else Effect.READ)


def written_by(func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor or tensors that a call writes to, or None."""
    if effect_of(func) is Effect.EDIT or kwargs.get("inplace"):
        return args[0] if args else next(iter(kwargs.values()))
    return kwargs.get("out")


def tensors_in(nest: Any) -> list[Tensor]:
    return [each for each in tree_leaves(nest) if isinstance(each, Tensor)]
