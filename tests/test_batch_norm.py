"""Synchronised batch norm, and the moving average, against one plain process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import shoal
from shoal.losses import classification
from tests.reference import (
    FP32,
    Twins,
    adamw,
    assert_same_on_all_ranks,
    config_of,
    mlp,
    regression,
    squared_error,
)
from tests.test_transformers import images, resnet


def pictures(step):
    return F.interpolate(images(step)[0], size=24), images(step)[1]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_resnet_equals_one_process(some_layout, recompute):
    def body(config):
        Twins(config, resnet, adamw).train(3, pictures, classification)

    some_layout.run(body, sync_batch_norm=True, recompute=recompute)


def test_under_a_pipeline_and_in_16_bits(pools):
    def body():
        Twins(config_of(sync_batch_norm=True, pipeline=2), resnet, adamw).train(
            2, pictures, classification
        )
        twins = Twins(config_of(sync_batch_norm=True, precision="bf16"), normed)
        twins.tolerance = {"rtol": 0.1, "atol": 0.02}
        twins.train(2, lambda step: regression(step, 30))

    pools(4).run(body)


def normed():
    plain = nn.BatchNorm1d(3, affine=False, momentum=None)
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3), plain)


@pytest.mark.parametrize("rows", [2, 4])
def test_a_rank_may_have_one_row_or_none(pools, rows):
    def body():
        config = config_of(sync_batch_norm=True, zero=3, transport="collective")
        twins = Twins(config, lambda: normed().double())
        data = lambda step: [each.double() for each in regression(step, rows)]  # noqa: E731
        twins.train(3, data, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))

    pools(3).run(body)


def test_without_it_all_ranks_evaluate_with_the_same_statistics(pools):
    def body():
        twins = Twins(config_of(), normed)
        twins.engine.train_step(twins.share(regression(0)), squared_error)
        twins.engine.evaluate([regression(1)], squared_error)
        assert_same_on_all_ranks(dict(twins.model.named_buffers()))
        with pytest.raises(shoal.ShoalError, match="has no batch norm"):
            Twins(config_of(sync_batch_norm=True))

    pools(2).run(body)


def test_the_moving_average_is_torchs_and_is_sharded_and_saved(some_layout, tmp_path):
    def body(config):
        twins = Twins(config)
        average = AveragedModel(twins.plain, multi_avg_fn=get_ema_multi_avg_fn(0.6))
        for step in range(4):
            twins.train(1)
            average.update_parameters(twins.plain)
            if step == 1:
                twins.engine.save(tmp_path)
                twins.engine.train_step(regression(9), squared_error)
                twins.engine.load(tmp_path)
        with twins.engine.averaged():
            assert_close(twins.engine.full_state_dict(), average.module.state_dict(), **FP32)
            assert_close(twins.model(regression(0)[0]), average(regression(0)[0]), **FP32)
            with pytest.raises(shoal.ShoalError, match="inside averaged"):
                twins.train(1)
        twins.train(1)
        with twins.engine.shards(twins.model.parameters()) as shards:
            held = shards[0].total(torch.tensor(sum(s.extras["average"].numel() for s in shards)))
        assert config.zero == 0 or held == sum(p.numel() for p in mlp().parameters())

    some_layout.run(body, average=0.6)


@pytest.mark.parametrize("case", ["empty", "absent", "ignored"])
def test_the_first_rank_may_add_nothing_to_the_loss(pools, case):
    def body():
        twins, first = Twins(config_of(sync_batch_norm=True), normed), dist.get_rank() == 0
        inputs, labels = regression(0, 8)[0], torch.tensor([-100] * 3 + [0, 1, 2, 0, 1])
        rows = slice(3 * (case == "ignored")) if first else slice(3, None)
        if not (first and case == "absent"):
            twins.engine.backward(*classification(twins.model, (inputs[rows], labels[rows])))
        rows = slice(0 if case == "ignored" else 3, None)
        twins.follow(
            twins.engine.step(), classification(twins.plain, (inputs[rows], labels[rows]))[0]
        )
        twins.check()

    pools(2).run(body)


def test_an_average_is_that_of_the_weights_that_were_loaded(pools, tmp_path):
    def body():
        config = config_of(average=0.6)
        engine = Twins(config).train().engine
        engine.save(tmp_path).result()
        frozen = shoal.Engine(mlp(), None, config)
        frozen.load(tmp_path)
        with engine.averaged(), frozen.averaged():
            assert_close(frozen.full_state_dict(), engine.full_state_dict(), rtol=0, atol=0)
        engine.load(tmp_path, weights_only=True)
        with pytest.raises(shoal.ShoalError, match="no average yet"), engine.averaged():
            pass

    pools(2).run(body)
