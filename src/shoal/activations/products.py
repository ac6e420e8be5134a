"""Selective recomputation: a block's second run is handed the matrix products of its first."""

from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shoal.operations import tensors_in

# Not bmm: attention's scores are large, and cheap for their size.
_PRODUCTS = {"mm", "addmm", "_linear_pointwise", "_grouped_mm", "convolution"}
_FUSED_ATTENTION = "_scaled_dot_product_"


class Products(TorchDispatchMode):
    """Torch's own form raises if a product is later changed in place. This one makes it again."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, tuple[Any, list[int]]] = {}
        self._runs = 0

    def during_run(self) -> "Products":
        self._runs += 1
        self._numbers = count()
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func._opname
        attends = name.startswith(_FUSED_ATTENTION) and not _draws(func, args, kwargs or {})
        if name not in _PRODUCTS and not attends:
            return func(*args, **(kwargs or {}))
        number = next(self._numbers)
        if number in self._kept:
            result, versions = self._kept.pop(number)
            if _versions(result) == versions:
                return tree_map_only(Tensor, Tensor.detach, result)
        result = func(*args, **(kwargs or {}))
        if self._runs == 1:
            kept = tree_map_only(Tensor, _alias, result)
            self._kept[number] = kept, _versions(kept)
        return result


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Skipping it would leave the generator elsewhere for the dropout that follows."""
    names = (argument.name for argument in func._schema.arguments)
    return bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


def _alias(tensor: Tensor) -> Tensor:
    """With the version counter, but not the graph, which would keep itself alive through it."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def _versions(result: Any) -> list[int]:
    return [each._version for each in tensors_in(result)]
