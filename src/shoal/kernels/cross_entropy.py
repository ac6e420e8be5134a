"""Cross-entropy in fp32, a few rows at a time, so that no fp32 copy of the logits exists whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PIECE = 1 << 18  # elements, so that they stay in the CPU's cache
_DEVICE_PIECE = 1 << 27


def _pieces(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max((_PIECE if logits.is_cpu else _DEVICE_PIECE) // logits.shape[1], 1)
    return zip(*(each.split(rows) for each in (logits, *others)), strict=True)


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _log_norm(rows: Tensor) -> Tensor:
    return rows.amax(1) - rows.log_softmax(1).amax(1)  # faster than logsumexp, which is not fused


class _RowStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, with_sums: bool) -> tuple[Tensor, ...]:
        ctx.save_for_backward(logits, columns)
        ctx.with_sums, wide = with_sums, _wide(logits)
        norms = torch.cat([_log_norm(piece.to(wide)) for (piece,) in _pieces(logits)])
        picked = logits.gather(1, columns[:, None])[:, 0].to(wide)
        if not with_sums:
            return norms, picked, torch.zeros_like(norms)
        return norms, picked, torch.cat([piece.sum(1, dtype=wide) for (piece,) in _pieces(logits)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, columns = ctx.saved_tensors
        result = torch.empty_like(logits)
        by_row, done = (each[:, None] for each in (columns, *gradients)), 0
        for piece, column, of_norm, of_picked, of_sum in _pieces(logits, *by_row):
            wide = piece.softmax(1, _wide(logits))
            # Out of place for a gradient that will be differentiated in turn.
            wide = wide * of_norm if torch.is_grad_enabled() else wide.mul_(of_norm)
            wide.scatter_add_(1, column, of_picked)
            result[done : (done := done + len(piece))] = wide + of_sum if ctx.with_sums else wide
        return result, None, None


def row_statistics(logits: Tensor, columns: Tensor, with_sums: bool) -> Sequence[Tensor]:
    """For each row: the log of the sum of exponentials, the logit in its column, and the sum."""
    return _RowStatistics.apply(logits, columns, with_sums)


def row_losses(
    statistics: Sequence[Tensor], counts: Tensor, classes: int, smoothing: float
) -> Tensor:
    norms, picked, sums = statistics
    return (norms - (1 - smoothing) * picked - smoothing / classes * sums).masked_fill(~counts, 0)


def summed_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Over rows of logits, each with a class, -100, or a row of probabilities."""
    if type(logits) is Tensor and logits.is_cpu and logits.numel() > _PIECE and labels.dim() == 1:
        counts = labels != -100
        statistics = row_statistics(logits, labels * counts, smoothing > 0)
        return row_losses(statistics, counts, logits.shape[1], smoothing).sum()
    return stock_cross_entropy(logits, labels, smoothing)


def stock_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    return F.cross_entropy(
        logits.to(_wide(logits)), labels, reduction="sum", label_smoothing=smoothing
    )
