import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.errors import MismatchError, NonFiniteError
from tests.reference import Twins, adamw, mlp, regression, sgd, share_of, squared_error


def poisoned(model, batch):
    """One element of one gradient is infinite, on one rank."""
    return squared_error(model, batch) + model[0].bias[2] * (
        torch.inf if dist.get_rank() == 1 else 0
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_non_finite_step_is_skipped_everywhere_and_a_run_of_them_raises(layout, precision):
    def body(config):
        twins = Twins(config, mlp, adamw, lambda o: torch.optim.lr_scheduler.StepLR(o, 1)).train(1)

        def state():
            optimizer = twins.optimizers[0]
            moments = copy.deepcopy(list(optimizer.state.values()))
            return twins.engine.full_state_dict(), moments, optimizer.param_groups[0]["lr"]

        before = state()
        for _ in range(2):
            result = twins.engine.train_step(share_of(regression(0)), poisoned)
            assert result.skipped and not result.grad_norm.isfinite()
        assert_close(state(), before, rtol=0, atol=0)
        twins.train(1)
        for _ in range(2):
            twins.engine.train_step(share_of(regression(0)), poisoned)
        with pytest.raises(NonFiniteError, match=r"3 steps in a row.*0\.bias"):
            twins.engine.train_step(share_of(regression(0)), poisoned)

    layout.run(body, precision=precision, max_skipped_steps=3)


def test_a_step_with_no_weight_is_skipped(some_layout):
    def body(config):
        twins = Twins(config)
        assert twins.engine.train_step(regression(0), lambda *a: (squared_error(*a), 0)).skipped
        twins.train()

    some_layout.run(body)


def test_a_skipped_batch_does_not_spoil_batch_norm(some_layout):
    def body(config):
        model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        engine = shoal.Engine(model, sgd(model), config)
        engine.train_step(regression(0), squared_error)
        good = model[1].running_var.clone()
        assert engine.train_step([each / 0 for each in regression(0)], squared_error).skipped
        assert torch.equal(model[1].running_var, good)

    some_layout.run(body)


def test_the_loss_scale_backs_off_and_grows_whatever_the_weights(some_layout):
    def body(config):
        twins = Twins(dataclasses.replace(config, loss_scale=shoal.LossScaling(window=2)))
        scale = twins.engine._custody.accumulation.scale

        def heavy(model, batch):
            return 30 * squared_error(model, batch), 1e5 * len(batch[0])

        skips = 0
        while (result := twins.engine.train_step(share_of(regression(0)), heavy)).skipped:
            skips += 1
        assert 1 <= skips <= 8 and scale.value == 2**16 / 2**skips
        twins.follow(result, 30 * squared_error(twins.plain, regression(0)))
        twins.engine.train_step(regression(0), lambda *a: (squared_error(*a) / 100, 1e5))
        assert scale.value == 2**17 / 2**skips

    some_layout.run(body, precision="fp16")


def test_rates_that_differ_between_ranks_raise(some_layout):
    def body(config):
        twins = Twins(config)
        twins.optimizers[0].param_groups[0]["lr"] /= 1 + dist.get_rank()
        with pytest.raises(MismatchError, match=r"rank 1: .*0\.05"):
            twins.train(1)

    some_layout.run(body)


def test_a_replaced_parameter_raises(some_layout):
    def body(config):
        twins = Twins(config)
        twins.model[5] = nn.Linear(7, 3)
        with pytest.raises(shoal.ShoalError, match=r"5\.weight.*replaced"):
            twins.train(1)

    some_layout.run(body)
