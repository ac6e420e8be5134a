"""SIGTERM, put off until each engine with a checkpoint folder has saved at a step boundary."""

import os
import signal
import threading
import weakref
from typing import Any


class _Termination:
    """One for the process, like the signal handler that it owns."""

    def __init__(self) -> None:
        self.requested = False
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._previous: Any = signal.SIG_DFL
        self._chaining = False  # a user's handler may call this one in turn

    def defer_for(self, owner: object) -> None:
        self._owners.add(owner)
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) != self._handle:
            self._previous = signal.signal(signal.SIGTERM, self._handle)

    def release(self, owner: object) -> bool:
        """Returns whether no engine is left to wait for."""
        self._owners.discard(owner)
        return not self._owners

    def _handle(self, number: int, frame: Any) -> None:
        self.requested = bool(self._owners)
        if callable(self._previous) and not self._chaining:
            self._chaining = True
            try:
                self._previous(number, frame)
            finally:
                self._chaining = False
        elif not self._owners and self._previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


TERMINATION = _Termination()
# A forked worker inherits the handler, but never reaches a step.
os.register_at_fork(after_in_child=TERMINATION._owners.clear)
