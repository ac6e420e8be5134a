"""Tensors that know which other stages' values they would have been computed from.

A stage runs the code between layers on these in place of what it does not have. Their shapes are
right, which is all that masks and position tables need. So no missing value can reach a result, or
decide a branch, unnoticed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves

from shoal.errors import CutError
from shoal.operations import Effect, Operation, StandIn, effect_of, name_of, tensors_in, written_by

_NEEDS_NO_VALUES = {
    *("stride", "is_contiguous", "storage_offset", "data_ptr", "untyped_storage", "is_pinned"),
    *("__hash__", "__repr__", "rand_like", "randn_like", "full_like", "randint_like"),
}
_READS_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SHAPES_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive"}

Port = tuple[int, int, int]  # a layer, which call of it, and which tensor of its output


@dataclass(frozen=True)
class Source:
    what: str
    remedy: str
    stages: frozenset[int] = frozenset()  # that have it
    port: Port | None = None  # if it can be sent to later stages
    weight: str = ""  # its name, if it is one

    def missing(self, where: str) -> CutError:
        return CutError(
            f"The model cannot be cut here: {where} uses {self.what}, which is on another "
            f"pipeline stage. {self.remedy}"
        )


class Watcher:
    """Hears of what is done with traced tensors. This one is a stage's, which has no values."""

    watching = True

    def on_read(self, sources: frozenset[Source], operation: str) -> None:
        raise min(sources, key=str).missing(f"`{operation}`")

    def on_derive(self, sources: frozenset[Source]) -> frozenset[Source]:
        return sources


class Traced(StandIn):
    sources: frozenset[Source]
    watcher: Watcher

    @classmethod
    def __torch_function__(
        cls, func: Operation, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with DisableTorchFunctionSubclass():
            return _dispatch(func, args, kwargs or {})


def trace(tensor: Tensor, sources: frozenset[Source], watcher: Watcher) -> Tensor:
    tensor.__class__ = Traced
    vars(tensor).update(sources=sources, watcher=watcher)
    return tensor


def absent(
    shape: Any, dtype: torch.dtype, device: torch.device, source: Source, watcher: Watcher
) -> Tensor:
    """It takes no memory."""
    value = torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
    return trace(value.expand(shape), frozenset([source]), watcher)


def _traced_in(nest: Any) -> list[Traced]:
    return [each for each in tree_leaves(nest) if type(each) is Traced and each.watcher.watching]


def sources_of(nest: Any) -> frozenset[Source]:
    return frozenset().union(*(each.sources for each in _traced_in(nest)))


def _dispatch(func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in ("grad", "backward") and _traced_in(args):
        raise CutError("Gradients cannot be taken inside loss_fn across a pipeline's stages.")
    if name in _NEEDS_NO_VALUES or effect_of(func) is Effect.BOOKKEEPING:
        return func(*args, **kwargs)
    inputs = tree_leaves(args[0] if name in _READS_THE_FIRST else (args, kwargs))
    if not (traced := _traced_in(inputs)):
        return func(*args, **kwargs)
    watcher, sources = traced[0].watcher, sources_of(traced)
    written = written_by(func, args, kwargs)
    targets = tensors_in(written)
    # Indices and masks can decide shapes, and an ordinary tensor may have views that nobody traces.
    ordinary_target = any(type(each) is not Traced for each in targets)
    if name in _SHAPES_BY_VALUES or ordinary_target:
        watcher.on_read(sources, name)
    elif indices := [each for each in traced if not each.is_floating_point()]:
        watcher.on_read(sources_of(indices), name)
    if targets and 0 in targets[0].stride():  # it has no memory to write to
        result = written
    else:
        with torch.no_grad():
            result = func(*args, **kwargs)
    made = tensors_in(result)
    if not made and not targets and not isinstance(result, str if name == "type" else ()):
        watcher.on_read(sources, name)
    sources = watcher.on_derive(sources)
    for tensor in made:
        if not any(tensor is each for each in inputs):
            trace(tensor, sources, watcher)
    for tensor in targets:
        if type(tensor) in (Tensor, Traced):
            trace(tensor, sources, watcher)
    return result
