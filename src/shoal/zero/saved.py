"""Keeps autograd from holding gathered weights between forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from shoal.hooks import pack_plain, unpack_plain
from shoal.zero.unit import Slot
from shoal.zero.weights import Weights

is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _View:
    """How a tensor lies in the storage of a parameter."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def on(self, tensor: Tensor) -> Tensor:
        view = torch.empty(0, dtype=self.dtype, device=tensor.device)
        return view.set_(tensor.untyped_storage(), self.offset, self.shape, self.stride)


@dataclass(frozen=True)
class _SavedWeight:
    weights: Weights
    slot: Slot
    view: _View
    version: int


class saving_places(torch.autograd.graph.saved_tensors_hooks):
    """Around one operation: saves where each weight lies, and gathers it again for backward.

    Hooks do not nest, so other tensors are handed to the hooks outside, such as `checkpoint`'s.
    """

    def __init__(self, operands: list[tuple[Any, Slot, Weights]]) -> None:
        outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
        pack_other, unpack_other = outer or (pack_plain, unpack_plain)

        def pack(tensor: Tensor) -> Any:
            with DisableTorchFunctionSubclass():
                for operand, slot, weights in operands:
                    if is_alias_of(tensor, operand) and slot.unit.weights is not None:
                        version = slot.part.parameter._version
                        return _SavedWeight(weights, slot, _View.of(tensor), version)
            return pack_other(tensor)

        def unpack(saved: Any) -> Tensor:
            return _unpack_weight(saved) if isinstance(saved, _SavedWeight) else unpack_other(saved)

        self._operands = operands
        super().__init__(pack, unpack)

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        self._operands.clear()  # the graph keeps `pack`, which must not keep gathered views


def _unpack_weight(saved: _SavedWeight) -> Tensor:
    parameter = saved.slot.part.parameter
    with DisableTorchFunctionSubclass():
        unpack_plain((parameter, saved.version), f"`{saved.slot.record.name}`")
        saved.weights.require([saved.slot.unit])
        return saved.view.on(parameter)
