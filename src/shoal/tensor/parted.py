"""Activations of the whole shape, of which each rank holds a part until an operation needs more.

Logits are parted by class, and get through a cross-entropy that way. With sequence parallelism,
hidden states are parted by token, and get through norms, dropout and residual sums. Any other
operation gathers them first, so a model that does something unforeseen is slower, but right.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal.comm import parts
from shoal.geometry import Split
from shoal.kernels.cross_entropy import row_losses, row_statistics
from shoal.operations import Effect, Operation, StandIn, effect_of, name_of
from shoal.tensor.group import Group, exchange

BY_TOKEN, BY_CLASS = 0, -1  # the axis of the split; tokens are the rows of all leading dimensions

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "tanh", "dropout"),
    *("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__"),
}
_CONVERSIONS = {"to", "float", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_NEEDS_THE_GRADIENT = {"register_hook", "retain_grad", "backward", "grad"}


class Parted(StandIn):
    part: Tensor  # it may be narrower than the dtype that the whole has been converted to
    parting: Split
    group: Group
    _whole: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Operation, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        with DisableTorchFunctionSubclass():
            if effect_of(func) is Effect.BOOKKEEPING and name not in _NEEDS_THE_GRADIENT:
                return func(*args, **kwargs)
            if (result := _on_parts(func, name, args, kwargs)) is not None:
                return result
            args, kwargs = tree_map_only(Parted, Parted.whole, (args, kwargs))
        return func(*args, **kwargs)

    def whole(self) -> Tensor:
        if self._whole is None:
            self.group.check_together()
            with torch.enable_grad():
                joined = self.group.joined(self.part, self.parting)
                self._whole = joined.view(self.shape).to(self.dtype)
        return self._whole


def parted(
    part: Tensor, split: Split, shape: Sequence[int], group: Group, dtype: torch.dtype | None = None
) -> Tensor:
    """Its own place in the graph serves autograd Functions, which take it as it is."""
    layout, narrow = (split.length, shape[-1]) if split.axis == BY_TOKEN else shape, part.dtype
    result: Any = exchange(
        part,
        lambda part: part.new_full((), torch.nan, dtype=dtype).expand(shape),
        lambda gradient: parts.take(gradient.reshape(layout), split).to(narrow),
    )
    result.__class__ = Parted
    vars(result).update(part=part, parting=split, group=group)
    return result


def is_parted(value: Any, axis: int | None = None) -> bool:
    """Whether its part can still stand for it."""
    if type(value) is not Parted or axis not in (None, value.parting.axis):
        return False
    whole = value._whole
    changed = whole is not None and (whole._version or whole._backward_hooks or whole.retains_grad)
    return torch.is_grad_enabled() and not changed


def _on_parts(func: Operation, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    first = next(each for each in tree_leaves((args, kwargs)) if type(each) is Parted)
    if not is_parted(first) or kwargs.get("inplace") or "out" in kwargs:
        return None
    if name in _ELEMENTWISE:
        return _elementwise(func, first, args, kwargs)
    if not args or first is not args[0]:
        return None
    split, group, part = first.parting, first.group, first.part
    if name in _CONVERSIONS:
        sample = func(first.new_empty((0,) * first.dim()), *args[1:], **kwargs)
        stays = sample.device == first.device and sample.dtype in (first.dtype, torch.float32)
        return parted(part, split, first.shape, group, sample.dtype) if stays else None
    if split.axis != BY_CLASS:
        return None
    if func is F.cross_entropy:
        return _cross_entropy(*args, **kwargs)
    index = args[-1] if isinstance(args[-1], tuple) else args[-1:]
    slices = name == "__getitem__" and all(each is ... or type(each) is slice for each in index)
    if slices or (name in _RESHAPES and not isinstance(args[-1], torch.dtype)):
        shape = func(first.detach(), *args[1:], **kwargs).shape
        if shape[-1:] == first.shape[-1:]:
            part = part[args[1]] if slices else part.reshape(*shape[:-1], part.shape[-1])
            return parted(part, split, shape, group, first.dtype)
    return None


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
    group, classes = logits.group, logits.parting.runs(logits.group.rank)[0]
    counts = target != ignore_index
    # A label that is no class at all stays out of range, and raises as it does in torch.
    elsewhere = ((target >= 0) & (target < classes.start)) | ~counts
    elsewhere |= (classes.stop <= target) & (target < logits.shape[1])
    columns = (target - classes.start).masked_fill(elsewhere, 0)
    norms, picked, sums = row_statistics(logits.part, columns, with_sums=label_smoothing > 0)
    mine = torch.stack([norms, picked.masked_fill(elsewhere, 0), sums])[None]
    norms, picked, sums = group.joined(mine, group.split(0, group.size)).unbind(1)
    statistics = norms.logsumexp(0), picked.sum(0), sums.sum(0)
    losses = row_losses(statistics, counts, logits.shape[1], label_smoothing)
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()
