"""An exponential moving average of the weights, sharded as their masters are."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.comm.roll import agreed
from shoal.errors import ShoalError
from shoal.zero.shards import Shard
from shoal.zero.unit import AVERAGE


class Average:
    """As in torch's `AveragedModel`, it starts from the weights after the first update."""

    def __init__(
        self,
        model: nn.Module,
        decay: float,
        shards: Callable[[Iterable[Tensor]], AbstractContextManager[list[Shard]]],
    ) -> None:
        self.in_place = False
        self._decay, self._shards = decay, shards
        # Not those that serve training alone, such as a search's scores.
        self._parameters = [each for each in model.parameters() if "exported" not in vars(each)]

    def after_step(self, result: Any) -> None:
        if not result.skipped:
            with self._shards(self._parameters) as shards:
                for parameter, shard in zip(self._parameters, shards, strict=True):
                    if AVERAGE in shard.extras:
                        shard.extras[AVERAGE].lerp_(
                            shard.values.to(shard.extras[AVERAGE].dtype), 1 - self._decay
                        )
                    elif parameter.requires_grad:
                        wide = torch.promote_types(shard.values.dtype, torch.float32)
                        shard.extras[AVERAGE] = shard.values.to(wide, copy=True)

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
            if not (averaged := [each for each in shards if AVERAGE in each.extras]):
                raise agreed(
                    ShoalError("There is no average yet: take a step, or load a run that has one.")
                )
            for shard in averaged:
                average = shard.extras[AVERAGE]
                shard.extras[AVERAGE] = shard.values.to(average.dtype, copy=True)
                shard.set(average)
        self.in_place = not self.in_place
