"""Where training stands in each data set, in terms that no layout changes.

A pass keeps its own cursor. The position moves to it when a step is taken or the pass ends, so a
look at a batch, by one rank or by all, costs training nothing.
"""

import warnings
import weakref
from collections.abc import Sized
from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass
class Cursor:
    epoch: int = 0
    samples: int = 0  # handed out in this epoch
    first_epoch: int = 0  # of the round of `epochs` under way
    finished: bool = False  # that round is over


class Position:
    def __init__(self, order: dict[str, Any] | None = None) -> None:
        self.order = order or {}  # what tells this data set's order from others in a checkpoint
        self.cursor = Cursor()
        self.trained = False
        self.restored = False  # so a pass with nothing left to do is a finished job, not a new one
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

    def restore(self, saved: dict[str, Any] | None) -> None:
        self.cursor = Cursor(**saved["cursor"] | {"finished": False}) if saved else Cursor()
        self.trained = self.restored = saved is not None
        self._latest = self._training = None

    def gave(self, cursor: Cursor, samples: int, share: float) -> None:
        cursor.samples += samples
        self._latest, self._latest_is_open = cursor, True
        self.shares.append(share)

    def stepped(self) -> None:
        if self._latest is not None:
            self.cursor, self.trained, self.restored = replace(self._latest), True, False
            self._training = self._latest if self._latest_is_open else None
        self._latest, self.shares = None, []

    def finish(self, cursor: Cursor) -> None:
        if self._training is None or self._training is cursor:
            self.cursor, self.restored = replace(cursor, finished=True), False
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
            self._positions[key] = Position({"length": length, "shuffled": shuffled, "seed": seed})
            self._claim(self._positions[key])
        return self._positions[key]

    def state(self) -> list[dict[str, Any]]:
        positions = dict.fromkeys([*self._positions.values(), *self._last_trained])
        trained = [each for each in positions if each.trained]
        return [{"order": p.order, "cursor": asdict(p.cursor)} for p in trained] + self._unclaimed

    def resume(self, state: list[dict[str, Any]]) -> None:
        self._unclaimed, self._last_trained = list(state), []
        for position in self._positions.values():
            self._claim(position)

    def clear(self) -> None:
        self._kept.clear()
        self._positions.clear()

    def _claim(self, position: Position) -> None:
        saved = next((each for each in self._unclaimed if each["order"] == position.order), None)
        position.restore(saved)
        if saved:
            self._unclaimed.remove(saved)

    def stepped(self) -> None:
        moved = [each for each in self._positions.values() if each._latest is not None]
        if self._unclaimed and moved and not any(each.trained for each in self._positions.values()):
            warnings.warn(
                f"The checkpoint was trained on data with {self._unclaimed[0]['order']}, and this "
                f"loader has {moved[0].order}, so it starts from its first epoch.",
                stacklevel=2,
            )
        for position in moved:
            position.stepped()
        self._last_trained = moved or self._last_trained
        self._share = 1.0

    def take_share(self) -> float:
        """This rank's share of the batch that a loss is about, if only one can be meant."""
        shares = [each for position in self._positions.values() for each in position.shares]
        for position in self._positions.values():
            position.shares = []
        if shares:
            self._share = shares[0] if len(set(shares)) == 1 else 1.0
        return self._share
