import pytest
import torch
from torch import nn

import shoal
from shoal.demo.model import GPT, Block
from shoal.structure import ROOT, assign_blocks, describe


def blocks_of(model, units=None):
    records = describe(model)
    assign_blocks(model, records, units)
    return {record.name: record.block for record in records}


def large_gpt():
    with torch.device("meta"):
        return GPT(vocabulary=16384, context=128, width=512, depth=4, heads=8)


@pytest.mark.parametrize("units", [None, (Block,), ("Block",), ("blocks.?",)])
def test_repeated_blocks_are_units_and_ties_stay_in_the_root(units):
    blocks = blocks_of(large_gpt(), units)
    layers = [
        {b for name, b in blocks.items() if name.startswith(f"blocks.{i}.")} for i in range(4)
    ]
    assert all(len(layer) == 1 for layer in layers) and len(set.union(*layers) - {ROOT}) == 4
    assert blocks["tokens.weight"] == blocks["norm.weight"] == ROOT


def test_a_model_without_repeats_is_cut_by_size():
    model = nn.Module()
    model.a, model.b, model.c, model.d = (nn.Linear(10, n, bias=False) for n in (2, 9, 12, 3))
    assert list(blocks_of(model, 100).values()) == [1, 1, 2, ROOT]
    assert len(set(blocks_of(model).values())) == 3


def test_tiny_blocks_are_joined():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(64)))
    assert len(set(blocks_of(model).values())) == 8


def test_a_selector_that_matches_nothing_raises():
    with pytest.raises(shoal.ShoalError, match=r"'layers\.\*' matches nothing"):
        blocks_of(large_gpt(), ("layers.*",))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(3), "lazy"),
        (lambda: nn.Embedding(3, 3, max_norm=1), "max_norm"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "complex"),
        (lambda: nn.DataParallel(nn.Linear(2, 2)), "model itself"),
    ],
)
def test_models_that_would_train_wrongly_are_refused(make, message):
    with pytest.raises(shoal.ShoalError, match=message):
        describe(make())
