import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal.checkpoint.codec import decode, encode
from shoal.errors import CheckpointError

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.sampled_from(["$", "value", "a/b", "a", 3, (1, 2), None])
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner)
)


def round_trip(value):
    tensors = {}
    text = json.dumps(encode(value, "extra", tensors.__setitem__), allow_nan=False)
    return decode(json.loads(text), tensors.__getitem__)


@given(values)
def test_plain_values_come_back_as_they_were(value):
    assert repr(round_trip(value)) == repr(value)


def test_tensors_arrays_and_counters_come_back_as_they_were():
    value = {
        "a/b": torch.ones(2),
        "a": {"b": torch.zeros(2, dtype=torch.bfloat16)},
        "rest": [
            torch.tensor(0.1),
            torch.tensor(1j),
            np.arange(3, dtype=np.uint32),
            Counter({3: 1}),
            {2},
            torch.half,
        ],
    }
    assert repr(round_trip(value)) == repr(value)


def test_what_would_need_a_pickle_is_named():
    with pytest.raises(CheckpointError, match="extra/model/0, a Linear"):
        round_trip({"model": [torch.nn.Linear(1, 1)]})
