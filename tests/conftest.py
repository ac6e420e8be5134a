import collections
import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every combination of layouts")


def pytest_collection_modifyitems(config, items):
    """Of a test marked `one_in(n)`, every n-th case; of one marked `slow`, none."""
    seen, dropped = collections.Counter(), []
    for item in [] if config.getoption("exhaustive") else items:
        dropped += [item] * bool(item.get_closest_marker("slow"))
        if mark := item.get_closest_marker("one_in"):
            dropped += [item] * bool(seen[item.function] % mark.args[0])
            seen[item.function] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def exhaustive(request):
    return request.config.getoption("exhaustive")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def pools():
    made = []

    @functools.cache
    def pool(size):
        made.append(Pool(size))
        return made[-1]

    yield pool
    for each in made:
        each.stop()


@dataclass
class Layout:
    pool: Pool
    options: dict

    def run(self, function, **options):
        """Call `function(config)` on every rank."""
        from tests.reference import config_of

        config = config_of(**(self.options | options))
        return self.pool.run(lambda: function(config))


def _layouts(name, combinations):
    @pytest.fixture(
        name=name, params=combinations, ids=lambda each: "{}ranks-zero{}-{}".format(*each)
    )
    def fixture(request, pools):
        ranks, zero, transport = request.param
        return Layout(pools(ranks), {"zero": zero, "transport": transport})

    return fixture


_every = _layouts(
    "layout",
    [(n, zero, via) for n in (2, 3) for zero in range(4) for via in ("auto", "collective")],
)
# One of each way to hold the weights: private, one shared copy, and gathered on demand.
_some = _layouts(
    "some_layout", [(2, 0, "auto"), (3, 1, "collective"), (2, 2, "auto"), (3, 3, "collective")]
)


@pytest.fixture
def shared_data():
    if "SHOAL_TEST_DATA" not in os.environ or not Path(os.environ["SHOAL_TEST_DATA"]).is_dir():
        pytest.skip("SHOAL_TEST_DATA names no folder")
    return Path(os.environ["SHOAL_TEST_DATA"])
