"""Spares Python's garbage collector the passes that would find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Around work that makes a few objects for each tensor, and keeps them until it ends.

    Each full pass would walk them all again. Young cycles are still freed, and the pass that is
    due follows afterwards. Where two threads overlap, the first one to come puts things back.
    """
    before = gc.get_threshold()
    if before[2] == _NEVER:
        yield
        return
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], before[2])
