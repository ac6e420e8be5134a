"""Exact means, and predictions in order, over batches that ranks share unevenly."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shoal.comm.roll import Roll, agreed
from shoal.data.batches import check_weight, split, weigher
from shoal.errors import ShoalError

_UNNAMED = ""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[model])  # a module may override `train` to undo what `eval` did
        for module, training in modes.items():
            module.training = training


class Tally:
    """A number is a mean, to be weighted. A tensor with rows holds predictions, to be joined."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._rows: dict[str, Tensor] = {}
        self._origins: list[int] = []  # the batch of each micro-batch

    def deal(self, batches: Iterable[Any], parts: int) -> Iterator[Any]:
        for index, batch in enumerate(batches):
            for micro_batch in split(batch, parts):
                self._origins.append(index)
                yield micro_batch

    def add(self, returned: Any, batch: Any, number: int) -> None:
        """The result for the micro-batch that `deal` gave with this number."""
        paired = isinstance(returned, tuple) and len(returned) == 2
        values = returned[0] if paired else returned
        named = values if isinstance(values, Mapping) else {_UNNAMED: values}
        weight = check_weight(returned[1]) if paired else None
        for name, value in named.items():
            if isinstance(value, tuple) and len(value) == 2:
                self._add_mean(name, value[0], check_weight(value[1]))
            elif isinstance(value, Tensor) and value.dim():
                rows = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
                self._rows[f"{self._origins[number]} {len(self._rows)} {name}"] = rows
            else:
                weight = weigher(batch)(returned)[1] if weight is None else weight
                self._add_mean(name, value, weight)

    def _add_mean(self, name: str, value: Any, weight: float) -> None:
        if not isinstance(name, str) or not hasattr(value, "__float__"):
            raise ShoalError(
                "metric_fn must return a mean, a dict of named means and predictions, or either "
                f"with a weight; it gave a {type(value).__name__} for {name!r}."
            )
        self._sums[name][0] += float(value) * weight if weight else 0.0
        self._sums[name][1] += weight

    def combine(self, roll: Roll) -> Any:
        """The same result on every rank. All ranks must have agreed to this."""
        sums: dict[str, list[list[float]]] = defaultdict(list)
        for theirs in roll.share_json(self._sums):
            for name, pair in theirs.items():
                sums[name].append(pair)
        result: dict[str, Any] = {}
        for name, pairs in sums.items():
            total, weight = map(sum, zip(*pairs, strict=True))
            result[name] = total / weight if weight else float("nan")
        result |= self._join_rows(roll)
        if not result:
            raise agreed(ShoalError("evaluate() got no samples on any rank."))
        return result.get(_UNNAMED, result)

    def _join_rows(self, roll: Roll) -> dict[str, Tensor]:
        """Batch by batch, then rank by rank: the order in which the loader dealt them."""
        pieces: dict[str, dict[tuple[int, int, int], Tensor]] = defaultdict(dict)
        for rank, blob in enumerate(roll.share_any(safetensors.torch.save(self._rows))):
            for key, rows in safetensors.torch.load(blob).items():
                batch_index, count, name = key.split(" ", 2)
                pieces[name][int(batch_index), rank, int(count)] = rows
        for name, parts in pieces.items():
            if len({rows.shape[1:] for rows in parts.values()}) > 1:
                raise agreed(ShoalError(f"The predictions {name} differ in shape; pad them."))
        return {
            name: torch.cat([parts[place] for place in sorted(parts)])
            for name, parts in sorted(pieces.items())
        }
