import os
import time

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.errors import MismatchError, PeerError
from tests.reference import Twins, config_of, mlp, regression, sgd, squared_error


def test_ranks_in_different_calls_are_told_which(layout):
    def body(config):
        twins = Twins(config)
        with pytest.raises(MismatchError, match=r"rank 0: full_state_dict; ranks? 1.*: train_step"):
            twins.engine.full_state_dict() if dist.get_rank() == 0 else twins.train(1)
        twins.train()

    layout.run(body)


def test_ranks_in_different_engines_are_told_which(some_layout):
    def body(config):
        engines = [Twins(config).engine for _ in range(2)]
        with pytest.raises(MismatchError, match="train_step of engine"):
            engines[dist.get_rank() % 2].train_step(regression(0), squared_error)

    some_layout.run(body)


def test_one_ranks_error_raises_on_all_and_training_can_go_on(layout):
    def failing(model, batch):
        if dist.get_rank() == 1 and len(batch[0]) == 3:
            raise KeyError("no such column")
        return squared_error(model, batch)

    def body(config):
        twins = Twins(config)
        with pytest.raises(KeyError if dist.get_rank() == 1 else PeerError, match="no such column"):
            twins.engine.train_step(regression(0), failing)
        twins.train()

    layout.run(body, micro_batches=2)


@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_a_silent_rank_is_named_after_the_timeout(pools, transport):
    def body():
        twins = Twins(config_of(transport=transport)).train(1)
        twins.engine._mesh.roll._transport.timeout = 0.5
        if dist.get_rank() == 1:
            return time.sleep(1)
        with pytest.raises(PeerError, match=r"Rank 1 did not answer within 0\.5 s.*train_step"):
            twins.train(1)
        with pytest.raises(PeerError, match="out of step"):
            twins.train(1)

    pools(2).run(body)
    pools(2).stop()


@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_a_rank_that_has_left_is_named_at_once(transport):
    def body():
        twins = Twins(config_of(transport=transport)).train(1)
        if twins.engine.data_rank == 1:
            os._exit(0)
        twins.train(1)

    with pytest.raises(shoal.ShoalError, match=r"Rank 0 failed(.|\n)*Rank 1 has left the job"):
        shoal.launch(body, 2)


@pytest.mark.parametrize(
    ("options", "width", "message"),
    [
        ({"zero": 2}, 7, r"rank 0: Config\(zero=1\); rank 1: Config\(zero=2\)"),
        ({"transport": "collective"}, 7, "transport.*differs"),
        ({}, 8, r"rank 0: 0\.weight of shape \(7, 5\).*rank 1: 0\.weight of shape \(8, 5\)"),
    ],
)
def test_ranks_that_built_different_things_are_told_how(pools, options, width, message):
    def body():
        model = mlp(width) if dist.get_rank() else mlp()
        with pytest.raises(shoal.ShoalError, match=message):
            shoal.Engine(
                model, sgd(model), config_of(**options) if dist.get_rank() else config_of()
            )
        Twins(config_of()).train(1)

    pools(2).run(body)


def test_replicas_must_divide_the_ranks(pools):
    def body():
        with pytest.raises(shoal.ShoalError, match="does not divide the 3 ranks"):
            Twins(config_of(replicas=2))

    pools(3).run(body)


@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_a_failure_inside_one_ranks_update_is_never_taken_for_success(pools, transport):
    class Failing(torch.optim.SGD):
        def step(self):
            if dist.get_rank() == 1 and self.param_groups[0]["lr"] == 0.5:
                raise MemoryError
            super().step()

    def body():
        twins = Twins(config_of(transport=transport), mlp, lambda m: Failing(m.parameters()))
        twins.optimizers[0].param_groups[0]["lr"] = 0.5
        with pytest.raises(MemoryError if dist.get_rank() else PeerError):
            twins.engine.train_step(regression(0), squared_error)

    pools(2).run(body)
    pools(2).stop()


def test_a_rank_that_hears_of_an_error_outside_the_engine_drops_its_gradients(pools):
    def body():
        twins = Twins(config_of(zero=3, transport="collective"))
        twins.engine.backward(100 * squared_error(twins.model, regression(9)))
        with pytest.raises(shoal.ShoalError, match="one element"):
            twins.model(torch.ones(5)) if dist.get_rank() else twins.engine.backward(torch.ones(2))
        twins.train()

    pools(2).run(body)


def test_building_an_engine_serves_an_earlier_one(pools):
    def body():
        twins = Twins(config_of(zero=3, transport="collective"))
        if dist.get_rank() == 0:
            assert torch.equal(twins.model(torch.ones(5)), twins.plain(torch.ones(5)))
        Twins(config_of()).train(1)

    pools(2).run(body)
