"""Loss functions for `train_step` and `evaluate`. Each returns (mean, labels that count)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.data.batches import IGNORED_LABEL, sent_ahead
from shoal.errors import ShoalError
from shoal.kernels.cross_entropy import summed_cross_entropy
from shoal.kernels.head import Unmade, deferring
from shoal.structure import is_transformers

__all__ = ["causal_lm", "classification", "cross_entropy"]


def cross_entropy(
    logits: Tensor, labels: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """In fp32, with the classes in the last dimension. Labels of -100 do not count."""
    return _cross_entropy(_count(labels), logits, labels, label_smoothing)


def _count(labels: Tensor) -> Tensor:
    """Before the model runs, so that the engine's reading it does not stall a GPU."""
    return sent_ahead((labels != IGNORED_LABEL).sum())


def _cross_entropy(
    count: Tensor, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    if labels.is_floating_point() and labels.shape == logits.shape:  # class probabilities
        labels = labels.reshape(-1, logits.shape[-1])
        count = torch.tensor(len(labels), device="cpu")
    elif labels.shape == logits.shape[:-1]:
        labels = labels.reshape(-1).long()
    else:
        raise ShoalError(
            f"Logits of shape {tuple(logits.shape)} do not fit labels of shape "
            f"{tuple(labels.shape)}: the classes must be in the last dimension."
        )
    if isinstance(logits, Unmade) and logits.made is None:
        total = logits.summed_cross_entropy(labels, label_smoothing)
    else:
        total = summed_cross_entropy(logits.reshape(-1, logits.shape[-1]), labels, label_smoothing)
    return total / count.clamp(min=1), count


def classification(
    model: nn.Module, batch: Any, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`batch` is (inputs, labels), or a mapping of the model's arguments and "labels"."""
    if isinstance(batch, Mapping) and "labels" in batch:
        labels, run = batch["labels"], partial(_logits, model, **_without_labels(batch))
    elif isinstance(batch, list | tuple) and len(batch) >= 2:
        labels, run = batch[-1], partial(_logits, model, *batch[:-1])
    else:
        raise ShoalError('classification needs (inputs, labels), or a mapping with "labels".')
    return _cross_entropy(_count(labels), run(), labels, label_smoothing)


def causal_lm(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Next-token loss. `batch` is token ids, or a mapping as Transformers' tokenizers make.

    "labels" line up with the inputs, and are shifted here. Without them, every token is a label
    unless "attention_mask" hides it or the token before it.
    """
    if isinstance(batch, Tensor):
        # The last token predicts nothing, so the model need not see it.
        targets = batch[..., 1:]
        return _cross_entropy(_count(targets), _logits(model, batch[..., :-1]), targets)
    if not isinstance(batch, Mapping) or not {"input_ids", "labels"} & batch.keys():
        raise ShoalError('causal_lm needs a tensor of token ids, or a mapping with "input_ids".')
    targets = batch["labels" if "labels" in batch else "input_ids"][..., 1:]
    if "labels" not in batch and (mask := batch.get("attention_mask")) is not None:
        targets = targets.masked_fill(mask[..., 1:] * mask[..., :-1] == 0, IGNORED_LABEL)
    # Padding the labels spares a copy of the logits.
    targets = F.pad(targets, (0, 1), value=IGNORED_LABEL)
    return _cross_entropy(_count(targets), _logits(model, **_without_labels(batch)), targets)


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name != "labels"}


def _head_weight(model: Any) -> Tensor | None:
    """That of the linear layer which is defined last."""
    for child in reversed(list(model.children())) if isinstance(model, nn.Module) else ():
        if (
            weight := child.weight if type(child) is nn.Linear else _head_weight(child)
        ) is not None:
            return weight
    return None


def _logits(model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    if is_transformers(model) and getattr(model.config, "use_cache", False):
        kwargs.setdefault("use_cache", False)  # nobody would read it
    with deferring(_head_weight(model)):
        output = model(*args, **kwargs)
    if isinstance(output, Mapping):
        return output["logits"]
    if hasattr(output, "logits"):
        return output.logits
    return output[0] if isinstance(output, tuple) else output
