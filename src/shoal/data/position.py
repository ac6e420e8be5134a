"""Where training stands in each data set, in terms that no layout changes.

A pass keeps its own cursor. The position follows only a pass that is trained on, so a look at the
data, by one rank or by all, costs training nothing.
"""

import warnings
import weakref
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

from shoal.errors import MismatchError, by_rank

_SAVED = ("epoch", "samples", "first_epoch", "looks")


@dataclass
class Cursor:
    epoch: int = 0
    samples: int = 0  # handed out in this epoch
    first_epoch: int = 0  # of the round of `epochs` under way
    looks: int = 0  # whole epochs read before any training, each of which had its own shuffle
    finished: bool = False  # the round is over


class Position:
    def __init__(self, order: dict[str, Any] | None = None) -> None:
        self.order = order or {}  # what tells this data set's order from others in a checkpoint
        self.cursor = Cursor()
        self.trained = False
        self.restored = False  # so a pass with nothing left to do is a finished job, not a new one
        self.shares: list[float] = []  # of batches not yet trained on; 1 is an even share
        self.latest: Cursor | None = None  # of the pass that gave the last batch
        self.unchecked = False  # that pass has not been compared with the other ranks'
        self._training: Cursor | None = None  # of the open pass that is being trained on
        self._latest_is_open = False

    def begin(self) -> Cursor:
        cursor = replace(self.cursor, finished=False)
        if self.cursor.finished or self._training is not None:
            # A pass in the middle of another starts its epoch afresh.
            cursor.first_epoch, cursor.samples = cursor.epoch, 0
        return cursor

    def gave(self, cursor: Cursor, samples: int, share: float) -> None:
        cursor.samples += samples
        self.unchecked |= cursor is not self._training
        self.latest, self._latest_is_open = cursor, True
        self.shares.append(share)

    def used(self) -> None:
        """A loss has been taken on the last batch."""
        if self.latest is not None:
            self._training = self.latest if self._latest_is_open else None
        self.shares = []

    def stepped(self) -> None:
        self.used()
        if self.latest is not None:
            self.cursor, self.trained, self.restored = replace(self.latest), True, False
        self.latest, self.unchecked = None, False

    def finish(self, cursor: Cursor, was_empty: bool) -> None:
        if self._training is cursor or (was_empty and self._training is None):
            self.cursor, self.restored = replace(cursor, finished=True), False
        elif not self.trained and self._training is None:
            self.cursor.looks = cursor.looks + cursor.epoch - cursor.first_epoch
        self.leave(cursor, forget=True)

    def leave(self, cursor: Cursor, forget: bool) -> None:
        if self._training is cursor:
            self._training = None
        if self.latest is cursor:
            self.latest, self._latest_is_open = None if forget else cursor, False
            self.shares = []

    def state(self, cursor: Cursor) -> dict[str, Any]:
        return {"order": self.order, "cursor": {name: getattr(cursor, name) for name in _SAVED}}

    def restore(self, saved: dict[str, Any] | None) -> None:
        self.cursor = Cursor(**{name: saved["cursor"][name] for name in _SAVED if saved})
        self.trained = self.restored = saved is not None
        self.latest = self._training = None


class Positions:
    """One for each data set and order, so that a loader made anew each epoch still moves on."""

    def __init__(self) -> None:
        self._positions: dict[tuple[int, bool, int], Position] = {}
        self._kept: dict[int, object] = {}
        self._share = 1.0
        self._last_trained: list[Position] = []  # saved even if their data sets have gone
        self._unclaimed: list[dict[str, Any]] = []  # from a checkpoint, for loaders yet to be made

    def of(self, dataset: object, shuffled: bool, seed: int) -> Position:
        key = (id(dataset), shuffled, seed)
        if key not in self._positions:
            # An id must never pass to another data set, which it might on some ranks only.
            if type(dataset).__weakrefoffset__:
                weakref.finalize(dataset, self._positions.pop, key, None)
            else:
                self._kept[id(dataset)] = dataset
            length = len(dataset) if isinstance(dataset, Sized) else None
            order = {"length": length, "shuffled": shuffled, "seed": seed, "ordinal": 0}
            while any(each.order == order for each in self._all()):
                order["ordinal"] += 1  # type: ignore[operator]
            self._positions[key] = Position(order)
            self._claim(self._positions[key])
        return self._positions[key]

    def take_share(self) -> float:
        """This rank's share of the batch that a loss is about, if only one can be meant."""
        if shares := [each for position in self._all() for each in position.shares]:
            self._share = shares[0] if len(set(shares)) == 1 else 1.0
        for position in self._all():
            position.used()
        return self._share

    @property
    def unchecked(self) -> bool:
        return any(each.unchecked and each.latest for each in self._all())

    def in_use(self) -> list[dict[str, Any]]:
        return [each.state(each.latest) for each in self._all() if each.latest]

    def stepped(self) -> None:
        moved = [each for each in self._all() if each.latest]
        if self._unclaimed and moved and not any(each.trained for each in self._all()):
            warnings.warn(
                f"The checkpoint was trained on data with {self._unclaimed[0]['order']}, and this "
                f"loader has {moved[0].order}, so it starts from its first epoch.",
                stacklevel=2,
            )
        for position in moved:
            position.stepped()
        self._last_trained = moved or self._last_trained
        self._share = 1.0

    def state(self) -> list[dict[str, Any]]:
        positions = dict.fromkeys([*self._all(), *self._last_trained])
        return [each.state(each.cursor) for each in positions if each.trained] + self._unclaimed

    def resume(self, state: list[dict[str, Any]]) -> None:
        self._unclaimed, self._last_trained = list(state), []
        for position in self._all():
            self._claim(position)

    def clear(self) -> None:
        self._kept.clear()
        self._positions.clear()

    def _all(self) -> list[Position]:
        return list(self._positions.values())  # a data set may be collected at any moment

    def _claim(self, position: Position) -> None:
        saved = next((each for each in self._unclaimed if each["order"] == position.order), None)
        position.restore(saved)
        if saved:
            self._unclaimed.remove(saved)


def disagreement(everyones: list[list[dict[str, Any]]]) -> MismatchError | None:
    """From each rank's `in_use`: ranks that read one data set must be at one place in one order."""
    for length in dict.fromkeys(each["order"]["length"] for each in everyones[0]):
        places = [
            [
                {"seed": e["order"]["seed"], **e["cursor"]}
                for e in mine
                if e["order"]["length"] == length
            ]
            for mine in everyones
        ]
        if all(places) and not any(all(place in each for each in places) for place in places[0]):
            return MismatchError(
                f"The ranks' loaders are at different places ({by_rank(e[0] for e in places)}). "
                "Give every rank the same seed, and make whole passes on every rank."
            )
    return None
