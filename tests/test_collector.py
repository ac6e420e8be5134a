import gc
import os
import weakref

import pytest
import torch

import shoal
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


def test_a_process_forked_meanwhile_collects_as_usual():
    before = gc.get_threshold()
    with full_collections_put_off():
        if not (child := os.fork()):
            os._exit(gc.get_threshold() != before)
    assert os.waitpid(child, 0)[1] == 0


def test_set_up_puts_them_off(pools):
    def body():
        before, seen = gc.get_threshold(), []

        def init(module):
            seen.append(gc.get_threshold())
            module.reset_parameters()

        with shoal.Engine(torch.nn.Linear(2, 2, device="meta"), None, init=init):
            assert seen[0][2] > before[2] and gc.get_threshold() == before

    pools(2).run(body)
