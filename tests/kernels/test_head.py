"""The head fused with the loss, against one plain process."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from shoal.kernels import head
from shoal.losses import causal_lm, classification
from tests.activations.test_activations import Watch
from tests.reference import Twins, config_of, gpt, tokens
from tests.tensor.test_tensor import Doubled
from tests.test_transformers import build, padded


def in_small_pieces():
    return mock.patch.multiple(head, _CPU_ROWS=8, _FEWEST_LOGITS=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_equals_one_process_and_the_logits_never_exist(some_layout, precision):
    def body(config):
        with in_small_pieces():
            twins = Twins(config, gpt).train(2, lambda step: tokens(step, 33), causal_lm)
            with Watch() as watch:
                loss = twins.engine.evaluate([tokens(0, 250)], causal_lm)
        assert loss == pytest.approx(causal_lm(twins.plain, tokens(0, 250))[0].item(), rel=1e-2)
        assert not {250 * 8 * 29 * size for size in (2, 4)} & set(watch.storages.values())

    some_layout.run(body, precision=precision)


def scripted(logits):
    return torch.jit.CompilationUnit("def cap(x):\n    return (x / 3).tanh()\n").cap(logits)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, logits):
        return self.function(logits)


@pytest.mark.parametrize(
    "afterwards", [lambda x: x, torch.tanh, torch.relu_, Doubled.apply, scripted]
)
def test_a_bias_smoothing_and_a_model_that_goes_on_after_its_head(pools, afterwards):
    def make():
        return nn.Sequential(nn.Embedding(29, 3), nn.Linear(3, 29), Then(afterwards))

    def data(step):
        return tokens(step), tokens(step + 1).masked_fill(tokens(step) < 9, -100)

    def body():
        with in_small_pieces():
            config = config_of(zero=3, transport="collective")
            Twins(config, make).train(3, data, partial(classification, label_smoothing=0.2))

    pools(2).run(body)


@pytest.mark.parametrize("layout", [{"pipeline": 2}, {"tensor": 2}, {"recompute": True}], ids=str)
def test_on_other_layouts(pools, layout):
    def body():
        with in_small_pieces():
            data = lambda step: {k: v.repeat(3, 1) for k, v in padded(step).items()}  # noqa: E731
            Twins(config_of(**layout), lambda: build("gpt2")).train(2, data, causal_lm)

    pools(2).run(body)
