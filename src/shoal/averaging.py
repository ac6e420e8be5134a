"""An exponential moving average of the weights, sharded as their masters are."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.zero.shards import Shard

_AVERAGE = "average"


class Average:
    """As in torch's `AveragedModel`, it starts from the weights after the first update."""

    def __init__(
        self,
        model: nn.Module,
        decay: float,
        shards: Callable[[Iterable[Tensor]], AbstractContextManager[list[Shard]]],
    ) -> None:
        self.in_place = False
        self._parameters, self._decay, self._shards = list(model.parameters()), decay, shards

    def after_step(self, result: Any) -> None:
        if not result.skipped:
            with self._shards(self._parameters) as shards:
                for parameter, shard in zip(self._parameters, shards, strict=True):
                    if _AVERAGE in shard.extras:
                        shard.extras[_AVERAGE].lerp_(
                            shard.values.to(shard.extras[_AVERAGE].dtype), 1 - self._decay
                        )
                    elif parameter.requires_grad:
                        wide = torch.promote_types(shard.values.dtype, torch.float32)
                        shard.extras[_AVERAGE] = shard.values.to(wide, copy=True)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self.in_place:
            raise ShoalError("averaged() cannot be called inside averaged().")
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        with self._shards(self._parameters) as shards:
            for shard in (each for each in shards if _AVERAGE in each.extras):
                average = shard.extras[_AVERAGE]
                shard.extras[_AVERAGE] = shard.values.to(average.dtype, copy=True)
                shard.set(average)
        self.in_place = not self.in_place
