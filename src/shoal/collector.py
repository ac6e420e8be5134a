"""Spares Python's garbage collector the passes that would find nothing."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1
_usual: list[int] = []  # the threshold that was last replaced


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Around work that makes a few objects for each tensor, and keeps them until it ends.

    Each full pass would walk them all again. Young cycles are still freed, and the pass that is
    due follows afterwards. Where two threads overlap, the first one to come puts things back.
    """
    if (full := gc.get_threshold()[2]) == _NEVER:
        yield
        return
    _usual[:] = [full]
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    if _usual and gc.get_threshold()[2] == _NEVER:
        gc.set_threshold(*gc.get_threshold()[:2], _usual[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)  # a loader's worker may start during a save
