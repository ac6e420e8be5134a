import pytest

from tests.pool import Pool


@pytest.fixture(scope="session")
def theirs():
    """DeepSpeed changes torch for good, so it gets ranks of its own."""
    pool = Pool(2, deadline=100)
    yield pool
    pool.stop()
