"""A DataLoader that deals each global batch out to the ranks, and remembers where it is."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from shoal.data.batches import take_rows
from shoal.errors import ConfigError
from shoal.geometry import even_bounds

Collate = Callable[[list[Any]], Any]


@dataclass
class Position:
    """In terms that no layout changes."""

    epoch: int = 0
    samples: int = 0  # handed out in this epoch
    first_epoch: int = 0  # of the round of `epochs` under way
    round_is_over: bool = False
    in_use: bool = False


class Positions:
    """One for each data set and order, so that a loader made anew each epoch still moves on."""

    def __init__(self) -> None:
        self._positions: dict[tuple[int, bool, int], Position] = {}
        self._kept: dict[int, object] = {}

    def of(self, dataset: object, shuffled: bool, seed: int) -> Position:
        key = (id(dataset), shuffled, seed)
        if key not in self._positions:
            # An id must never pass to another data set, which it might on some ranks only.
            if type(dataset).__weakrefoffset__:
                weakref.finalize(dataset, self._positions.pop, key)
            else:
                self._kept[id(dataset)] = dataset
        return self._positions.setdefault(key, Position())


@dataclass(frozen=True)
class Share:
    """Which samples of a global batch are this rank's."""

    rank: int
    ranks: int

    def of(self, samples: list[Any]) -> list[Any]:
        start, stop = even_bounds(len(samples), self.ranks)[self.rank : self.rank + 2]
        # With no sample of its own, a rank still needs one to give its empty batch a shape.
        return samples[start:stop] or samples[:1]


@dataclass(frozen=True)
class _CollateStream:
    """Every rank reads a stream in full, since nothing else keeps its order on any layout."""

    collate: Collate
    share: Share

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        return len(samples), self.collate(self.share.of(samples))


@dataclass
class _Indices:
    """This rank's indices for each batch of an epoch, from `start` on."""

    length: int
    batch_size: int
    drop_last: bool
    share: Share
    seed: int | None
    epoch: int = 0
    start: int = 0

    def sizes(self) -> list[int]:
        full, rest = divmod(self.length - self.start, self.batch_size)
        return [self.batch_size] * full + [rest] * (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.arange(self.length)
        if self.seed is not None:
            # The legacy generator, because NumPy promises never to change its stream.
            np.random.RandomState([self.seed, self.epoch]).shuffle(order)
        # Fixed now rather than at the first `next`, so that passes can overlap.
        ends = accumulate(self.sizes(), initial=self.start)
        return (self.share.of(order[start:stop].tolist()) for start, stop in pairwise(ends))


class Loader(DataLoader[Any]):
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        share: Share,
        position: Position,
        steps: Callable[[], int],
        *,
        epochs: int | None,
        shuffle: bool | None,
        seed: int,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        **options: Any,
    ) -> None:
        for name, value, least in (("batch_size", batch_size, 1), ("epochs", epochs or 0, 0)):
            if not isinstance(value, int) or value < least:
                raise ConfigError(
                    f"loader({name}={value!r}): expected a whole number from {least}."
                )
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise ConfigError(
                f"loader(seed={seed!r}): expected a whole number from 0 to 2**32 - 1."
            )
        if fixed := {"sampler", "batch_sampler", "generator", "in_order"} & options.keys():
            raise ConfigError(f"The loader sets the order itself; remove {', '.join(fixed)}.")
        self.position, self.epochs, self.global_batch_size = position, epochs, batch_size
        self._share, self._steps, self._seed = share, steps, seed
        self._indices: _Indices | None = None
        collate = collate_fn or default_collate
        if isinstance(dataset, IterableDataset):
            if shuffle:
                raise ConfigError("An iterable data set cannot be shuffled by the loader.")
            options |= {"batch_size": batch_size, "drop_last": drop_last}
            collate = _CollateStream(collate, share)
        else:
            order_seed = None if shuffle is False else seed
            self._indices = _Indices(len(dataset), batch_size, drop_last, share, order_seed)
            options["batch_sampler"] = self._indices
        self._shuffled = self._indices is not None and self._indices.seed is not None
        super().__init__(dataset, collate_fn=collate, generator=torch.Generator(), **options)

    def __len__(self) -> int:
        """The batches in all `epochs`, wherever the loader stands."""
        dropping = self._indices.drop_last if self._indices else self.drop_last
        full, rest = divmod(len(self.dataset), self.global_batch_size)  # type: ignore[arg-type]
        return (full + (rest > 0 and not dropping)) * (1 if self.epochs is None else self.epochs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A pass made in the middle of another one must not take that one's batches.
        position = Position() if self.position.in_use else self.position
        steps, position.in_use = self._steps(), True
        if position.round_is_over or self.epochs is None:
            position.first_epoch, position.round_is_over = position.epoch, False
        start = position.epoch, position.samples
        try:
            while position.epoch < position.first_epoch + (
                1 if self.epochs is None else self.epochs
            ):
                for size, batch in self._epoch(position.epoch, position.samples):
                    position.samples += size
                    yield batch
                position.epoch, position.samples = position.epoch + 1, 0
            position.round_is_over = True
        except GeneratorExit:
            if not self._shuffled and self._steps() == steps:  # a look at the first few batches
                position.epoch, position.samples = start
            raise
        finally:
            position.in_use = False

    def every_sample(self) -> Iterator[Any]:
        """One pass from the start, which leaves the position alone."""
        return (batch for _, batch in self._epoch(0, 0))

    def _epoch(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        # Seeds the workers, without a draw from the generator that dropout uses.
        entropy = np.random.SeedSequence([self._seed, epoch, start, self._share.rank])
        self.generator.manual_seed(int(entropy.generate_state(1)[0]))
        if self._indices is None:
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            done = -(-start // self.global_batch_size)
            batches: Iterator[tuple[int, Any]] = islice(super().__iter__(), done, None)
        else:
            self._indices.epoch, self._indices.start = epoch, start
            batches = zip(self._indices.sizes(), super().__iter__(), strict=True)
        for size, batch in batches:
            yield size, batch if self._share.rank < size else take_rows(batch, slice(0))
