import gc
import weakref

import pytest

from shoal.collector import full_collections_put_off


class Cycle:
    def __init__(self):
        self.itself = self


def test_young_cycles_still_go_and_the_setting_returns_after_overlaps_and_errors():
    before = gc.get_threshold()
    first, second = full_collections_put_off(), full_collections_put_off()
    first.__enter__()
    second.__enter__()
    cycle = weakref.ref(Cycle())
    kept = [[] for _ in range(20_000)]
    assert kept and cycle() is None and gc.get_threshold() != before
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    with pytest.raises(KeyError), full_collections_put_off():
        raise KeyError
    assert gc.get_threshold() == before
