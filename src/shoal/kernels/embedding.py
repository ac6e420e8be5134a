"""Embeddings whose backward touches only the rows that were looked up."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.destination import SMALLEST_WEIGHT, Destination, Destinations, Place


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, destination: Destination
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.destination = weight.shape, destination
        ctx.padding = -1 if padding is None else padding % len(weight)
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        if ctx.destination(partial(_add_rows, ids, gradient, ctx.padding)):
            return None, None, None, None
        dense = torch.ops.aten.embedding_dense_backward
        return None, dense(gradient, ids, ctx.shape[0], ctx.padding, False), None, None


def _add_rows(ids: Tensor, gradient: Tensor, padding: int, place: Place) -> None:
    table, empty, multiple = place
    rows, positions = ids.reshape(-1).unique(return_inverse=True)
    # In fp32, or a frequent token's sum would stall in 16 bits.
    wide = gradient.reshape(-1, table.shape[1]).to(torch.promote_types(table.dtype, torch.float32))
    sums = wide.new_zeros(len(rows), table.shape[1]).index_add_(0, positions, wide)
    sums[rows == padding] = 0
    (table.zero_() if empty else table).index_add_(0, rows, (sums * multiple).to(table.dtype))


def embedding(
    destinations: Destinations,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    destination = destinations(weight)
    if destination is None or weight.dim() != 2 or weight.numel() < SMALLEST_WEIGHT:
        return None
    if max_norm is not None or scale_grad_by_freq or sparse or input.is_nested:
        return None
    return _Embedding.apply(input, weight, padding_idx, destination)
