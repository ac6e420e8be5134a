"""Activations of the whole shape, of which each rank holds a part until an operation needs more.

Logits are parted by class, and get through a cross-entropy that way. With sequence parallelism,
hidden states are parted by token, and get through norms, dropout and residual sums. Any other
operation gathers them first, so a model that does something unforeseen is slower, but right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal.comm import parts
from shoal.geometry import Split
from shoal.kernels.cross_entropy import row_losses, row_statistics
from shoal.lazy import Lazy
from shoal.operations import Operation, name_of
from shoal.tensor.group import LOSS, READ, Group, exchange

BY_TOKEN, BY_CLASS = 0, -1  # the axis of the split; tokens are the rows of all leading dimensions

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "tanh", "dropout"),
    *("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__"),
}
_CONVERSIONS = {"to", "float", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}


class Parted(Lazy):
    part: Tensor  # it may be narrower than the dtype that the whole has been converted to
    parting: Split
    group: Group
    view_of: "tuple[Parted, Callable[[Tensor], Tensor]] | None" = None  # so that edits reach both
    is_exposed = False  # through `.data`, whose edits no version counter shows

    def make(self) -> Tensor:
        if self.view_of:
            return self.view_of[1](self.view_of[0].whole())
        self.group.check_together(READ)
        return self.group.joined(self.part, self.parting).view(self.shape).to(self.dtype)

    @classmethod
    def shortcut(cls, func: Operation, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        first = next(each for each in tree_leaves((args, kwargs)) if type(each) is Parted)
        name = name_of(func)
        if name in ("__get__", "__set__"):
            _root(first).is_exposed = True
        if not is_parted(first) or kwargs.get("inplace") or "out" in kwargs:
            return None
        if name in _ELEMENTWISE:
            return _elementwise(func, first, args, kwargs)
        if not args or first is not args[0]:
            return None
        if func is F.cross_entropy and first.parting.axis == BY_CLASS:
            return _cross_entropy(*args, **kwargs)
        return _rearranged(name, first, args[1:], lambda whole: func(whole, *args[1:], **kwargs))


def parted(
    part: Tensor, split: Split, shape: Sequence[int], group: Group, dtype: torch.dtype | None = None
) -> Parted:
    layout, narrow = (split.length, shape[-1]) if split.axis == BY_TOKEN else shape, part.dtype
    result: Any = exchange(
        part,
        lambda part: Parted.shaped(shape, dtype or narrow, part.device),
        lambda gradient: parts.take(gradient.reshape(layout), split).to(narrow),
    )
    vars(result).update(part=part, parting=split, group=group)
    return result


def is_parted(value: Any, axis: int | None = None) -> bool:
    """Whether its part can still stand for it."""
    if type(value) is not Parted or axis not in (None, value.parting.axis):
        return False
    made = (each for each in (value.made, _root(value).made) if each is not None)
    changed = any(each._version or each._backward_hooks or each.retains_grad for each in made)
    return torch.is_grad_enabled() and not (changed or _root(value).is_exposed)


def own_indices(indices: Tensor, split: Split) -> tuple[Tensor, Tensor]:
    """Into this rank's part, and where they are another rank's, for which they are 0.

    One that no rank has stays out of range, and raises as it does in torch.
    """
    own = split.runs(split.rank)[0]
    before, after = (
        (indices >= 0) & (indices < own.start),
        (own.stop <= indices) & (indices < split.length),
    )
    return (indices - own.start).masked_fill(before | after, 0), before | after


def _root(tensor: Parted) -> Parted:
    return _root(tensor.view_of[0]) if tensor.view_of else tensor


def _rearranged(
    name: str, tensor: Parted, rest: Any, operation: Callable[[Tensor], Tensor]
) -> Tensor | None:
    part, shape, dtype = tensor.part, tensor.shape, tensor.dtype
    index = rest[0] if name == "__getitem__" and isinstance(rest[0], tuple) else rest
    slices = name == "__getitem__" and all(each is ... or type(each) is slice for each in index)
    reshapes = name in _RESHAPES and not any(isinstance(each, torch.dtype) for each in rest)
    if name in _CONVERSIONS:
        sample = operation(part.new_empty((0,) * len(shape), dtype=dtype))
        if sample.device != part.device or sample.dtype not in (dtype, torch.float32):
            return None
        dtype = sample.dtype
    elif tensor.parting.axis == BY_CLASS and (slices or reshapes):
        shape = operation(part.new_empty(()).expand(shape)).shape
        if shape[-1:] != tensor.shape[-1:]:
            return None
        part = part[rest[0]] if slices else part.reshape(*shape[:-1], part.shape[-1])
    else:
        return None
    result = parted(part, tensor.parting, shape, tensor.group, dtype)
    result.view_of = tensor, operation
    return result


def _elementwise(
    func: Operation, first: Parted, args: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    split, group, shape = first.parting, first.group, first.shape
    for each in tree_leaves((args, kwargs)):
        fits = is_parted(each, split.axis) or (type(each) is Tensor and split.axis == BY_TOKEN)
        if isinstance(each, Tensor) and not (fits and each.shape == shape):
            return None

    def part_of(tensor: Tensor) -> Tensor:
        if type(tensor) is Parted:
            return tensor.part.to(tensor.dtype)
        return group.taken(tensor.reshape(-1, shape[-1]), split)

    args, kwargs = tree_map_only(Tensor, part_of, (args, kwargs))
    if draws := func is F.dropout and kwargs["training"] and kwargs["p"]:
        group.own_draws.begin()
    result = func(*args, **kwargs)
    if draws:
        group.own_draws.end()
    return parted(result, split, shape, group)


def _cross_entropy(
    logits: Parted,
    target: Tensor,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **others: Any,
) -> Tensor | None:
    """The ranks exchange three numbers for each row."""
    if logits.dim() != 2 or target.dim() != 1 or any(each is not None for each in others.values()):
        return None
    group, counts = logits.group, target != ignore_index
    group.check_together(LOSS)
    columns, elsewhere = own_indices(target.masked_fill(~counts, 0), logits.parting)
    norms, picked, sums = row_statistics(logits.part, columns, with_sums=label_smoothing > 0)
    mine = torch.stack([norms, picked.masked_fill(elsewhere, 0), sums])[None]
    norms, picked, sums = group.joined(mine, group.split(0, group.size)).unbind(1)
    statistics = norms.logsumexp(0), picked.sum(0), sums.sum(0)
    losses = row_losses(statistics, counts, logits.shape[1], label_smoothing)
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()
