"""Cross-entropy in fp32, a few rows at a time, so that no fp32 copy of the logits exists whole."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PIECE = 1 << 18  # elements, so that they stay in the cache


def _pieces(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(_PIECE // logits.shape[1], 1)
    return zip(*(each.split(rows) for each in (logits, *others)), strict=True)


def _stock(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels, reduction="sum", label_smoothing=smoothing)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.smoothing = smoothing
        totals = [_stock(rows, classes, smoothing) for rows, classes in _pieces(logits, labels)]
        return torch.stack(totals).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = ctx.saved_tensors
        if torch.is_grad_enabled():  # a gradient that will be differentiated in turn
            total = _stock(logits, labels, ctx.smoothing)
            return torch.autograd.grad(total, logits, gradient, create_graph=True)[0], None, None
        result = torch.empty_like(logits)
        counted = (labels >= 0)[:, None].to(gradient.dtype)
        columns, hit = labels.clamp(min=0)[:, None], counted * (ctx.smoothing - 1)
        for piece, out, column, step, keep in _pieces(logits, result, columns, hit, counted):
            wide = piece.softmax(1, gradient.dtype)
            wide.scatter_add_(1, column, step)
            if ctx.smoothing:
                wide -= ctx.smoothing / wide.shape[1]
            out.copy_(wide.mul_(gradient * keep))
        return result, None, None


def summed_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Over rows of logits, each with a class, -100, or a row of probabilities."""
    if logits.is_cpu and logits.numel() > _PIECE and labels.dim() == 1:
        return _CrossEntropy.apply(logits, labels, smoothing)
    return _stock(logits, labels, smoothing)
