from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.data.batches import split, weigher

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    pair: Pair
    names: list


@given(st.integers(0, 20), st.integers(1, 8))
def test_micro_batches_hold_every_row_once(rows, count):
    ids, names = torch.arange(rows), [str(row) for row in range(rows)]
    batch = UserDict(sample=Sample(Pair(ids, None), names), scale=torch.tensor(2.0), mode="train")
    parts = list(split(batch, count))
    assert len(parts) == min(rows, count)
    assert [row for part in parts for row in part["sample"].pair.left.tolist()] == ids.tolist()
    assert [name for part in parts for name in part["sample"].names] == names
    assert all(type(p) is UserDict and p["scale"] == 2 and p["mode"] == "train" for p in parts)


def test_rows_that_disagree_raise_only_where_they_are_needed():
    batch = torch.ones(4), torch.ones(3)
    assert weigher(next(split(batch, 1)))((1.0, 5)) == (1.0, 5.0)
    for attempt in (lambda: split(batch, 2), lambda: weigher(batch)(1.0)):
        with pytest.raises(shoal.ShoalError, match="first dimensions 4, 3"):
            attempt()


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), torch.ones(2), "3", None])
def test_bad_weights_raise(weight):
    with pytest.raises(shoal.ShoalError, match="A weight must be"):
        weigher(None)((torch.ones(()), weight))
