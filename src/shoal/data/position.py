"""Where training stands in each data set, in terms that no layout changes.

A pass keeps its own cursor. The position moves to it when a step is taken or the pass ends, so a
look at a batch, by one rank or by all, costs training nothing.
"""

import weakref
from dataclasses import dataclass, replace


@dataclass
class Cursor:
    epoch: int = 0
    samples: int = 0  # handed out in this epoch
    first_epoch: int = 0  # of the round of `epochs` under way
    finished: bool = False  # that round is over


class Position:
    def __init__(self) -> None:
        self.cursor = Cursor()
        self.shares: list[float] = []  # of batches not yet trained on; 1 is an even share
        self._latest: Cursor | None = None  # of the pass that gave the last batch
        self._training: Cursor | None = None  # of the open pass that steps are taken on
        self._latest_is_open = False

    def begin(self) -> Cursor:
        cursor = replace(self.cursor, finished=False)
        if self.cursor.finished or self._training is not None:
            # A pass in the middle of another starts its epoch afresh.
            cursor.first_epoch, cursor.samples = cursor.epoch, 0
        return cursor

    def gave(self, cursor: Cursor, samples: int, share: float) -> None:
        cursor.samples += samples
        self._latest, self._latest_is_open = cursor, True
        self.shares.append(share)

    def stepped(self) -> None:
        if self._latest is not None:
            self.cursor = replace(self._latest)
            self._training = self._latest if self._latest_is_open else None
        self._latest, self.shares = None, []

    def finish(self, cursor: Cursor) -> None:
        if self._training is None or self._training is cursor:
            self.cursor = replace(cursor, finished=True)
        self.leave(cursor, forget=True)

    def leave(self, cursor: Cursor, forget: bool) -> None:
        if self._training is cursor:
            self._training = None
        if self._latest is cursor:
            self._latest, self._latest_is_open = None if forget else cursor, False
            self.shares = []


class Positions:
    """One for each data set and order, so that a loader made anew each epoch still moves on."""

    def __init__(self) -> None:
        self._positions: dict[tuple[int, bool, int], Position] = {}
        self._kept: dict[int, object] = {}
        self._share = 1.0

    def of(self, dataset: object, shuffled: bool, seed: int) -> Position:
        key = (id(dataset), shuffled, seed)
        if key not in self._positions:
            # An id must never pass to another data set, which it might on some ranks only.
            if type(dataset).__weakrefoffset__:
                weakref.finalize(dataset, self._positions.pop, key)
            else:
                self._kept[id(dataset)] = dataset
        return self._positions.setdefault(key, Position())

    def stepped(self) -> None:
        for position in list(self._positions.values()):
            position.stepped()
        self._share = 1.0

    def take_share(self) -> float:
        """This rank's share of the batch that a loss is about, if only one can be meant."""
        shares = [each for position in self._positions.values() for each in position.shares]
        for position in self._positions.values():
            position.shares = []
        if shares:
            self._share = shares[0] if len(set(shares)) == 1 else 1.0
        return self._share
