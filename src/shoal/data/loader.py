"""A DataLoader that deals each global batch out to the ranks, and remembers where it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from shoal.data.batches import is_empty, take_rows
from shoal.data.position import Position
from shoal.data.random_state import random_state, set_random_state
from shoal.data.workers import Seeded, start_worker
from shoal.errors import ConfigError
from shoal.geometry import even_bounds

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Share:
    """Which samples of a global batch are this rank's."""

    rank: int
    ranks: int

    def rows(self, total: int) -> range:
        return range(*even_bounds(total, self.ranks)[self.rank : self.rank + 2])

    def of(self, samples: list[Any]) -> list[Any]:
        # With no sample of its own, a rank still needs one to give its empty batch a shape.
        return [samples[row] for row in self.rows(len(samples))] or samples[:1]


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
    seed: int
    shuffled: bool
    epoch: int = 0
    start: int = 0

    def sizes(self) -> list[int]:
        full, rest = divmod(self.length - self.start, self.batch_size)
        return [self.batch_size] * full + [rest] * (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.arange(self.length)
        if self.shuffled:
            # The legacy generator, because NumPy promises never to change its stream.
            np.random.RandomState([self.seed, self.epoch]).shuffle(order)
        # Fixed now rather than at the first `next`, so that passes can overlap.
        ends = accumulate(self.sizes(), initial=self.start)
        origin = self.seed, self.epoch, self.share.rank
        return (
            Seeded(self.share.of(order[start:stop].tolist()), (*origin, start))
            for start, stop in pairwise(ends)
        )


class Loader(DataLoader[Any]):
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        share: Share,
        position: Position,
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
        self._share, self._seed = share, seed
        self._indices: _Indices | None = None
        collate = collate_fn or default_collate
        if isinstance(dataset, IterableDataset):
            if shuffle:
                raise ConfigError("An iterable data set cannot be shuffled by the loader.")
            # Workers that persist would keep the first epoch's copy of the stream.
            options |= {
                "batch_size": batch_size,
                "drop_last": drop_last,
                "persistent_workers": False,
            }
            collate = _CollateStream(collate, share)
        else:
            self._indices = _Indices(
                len(dataset), batch_size, drop_last, share, seed, shuffle is not False
            )
            options["batch_sampler"] = self._indices
        self._shuffled = self._indices is not None and self._indices.shuffled
        options["worker_init_fn"] = partial(start_worker, options.get("worker_init_fn"))
        super().__init__(dataset, collate_fn=collate, generator=torch.Generator(), **options)

    def __len__(self) -> int:
        """The batches in all `epochs`, wherever the loader stands."""
        dropping = self._indices.drop_last if self._indices else self.drop_last
        full, rest = divmod(len(self.dataset), self.global_batch_size)  # type: ignore[arg-type]
        return (full + (rest > 0 and not dropping)) * (1 if self.epochs is None else self.epochs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        position, cursor = self.position, self.position.begin()
        epochs = 1 if self.epochs is None else self.epochs
        if self.epochs is None:
            cursor.first_epoch = cursor.epoch
        resumed, empty = cursor.samples > 0 and not position.restored, True
        try:
            while cursor.epoch < cursor.first_epoch + epochs:
                for size, batch in self._epoch(cursor.epoch + cursor.looks, cursor.samples):
                    share, empty = len(self._share.rows(size)) * self._share.ranks / size, False
                    position.gave(cursor, size, share)
                    yield batch
                cursor.epoch, cursor.samples = cursor.epoch + 1, 0
                if resumed and empty and cursor.epoch == cursor.first_epoch + epochs:
                    # The last pass was left right after its last batch.
                    cursor.first_epoch, resumed = cursor.epoch, False
            position.finish(cursor, empty)
        finally:
            position.leave(cursor, forget=not self._shuffled)

    @property
    def epoch(self) -> int:
        """The epochs that have been finished, which is where a resumed loop over epochs starts."""
        return self.position.cursor.epoch

    def every_sample(self) -> Iterator[Any]:
        """One pass from the start, which leaves the position alone."""
        return (batch for _, batch in self._epoch(0, 0))

    def _epoch(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        # Seeds the workers, without a draw from the generator that dropout uses. A stream may
        # shuffle itself by that seed, and must be the same on every rank and when it is resumed.
        place = [] if self._indices is None else [self._share.rank]
        entropy = np.random.SeedSequence([self._seed, epoch, *place])
        self.generator.manual_seed(int(entropy.generate_state(1)[0]))
        if self._indices is None:
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            batches: Iterator[tuple[int, Any]] = super().__iter__()
            _skip(batches, start)
        else:
            self._indices.epoch, self._indices.start = epoch, start
            batches = zip(self._indices.sizes(), super().__iter__(), strict=True)
        for size, batch in batches:
            yield size, batch if self._share.rows(size) else _emptied(batch)


def _skip(batches: Iterator[tuple[int, Any]], samples: int) -> None:
    """The generators have been through these samples already, so their draws are undone."""
    if samples:
        state = random_state(torch.device("cpu"))
        while samples > 0:
            samples -= next(batches, (samples,))[0]
        set_random_state(state, torch.device("cpu"))


def _emptied(batch: Any) -> Any:
    """Zero rows, or None for a batch of a kind whose rows cannot be seen."""
    empty = take_rows(batch, slice(0))
    return empty if is_empty(empty) else None
