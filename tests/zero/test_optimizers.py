import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import shoal
from shoal.errors import ConfigError
from tests.reference import (
    FP32,
    Twins,
    adamw,
    assert_same_on_all_ranks,
    config_of,
    mlp,
    regression,
    sgd,
    squared_error,
)


class Lars(optim.Optimizer):
    """Looks at shapes and norms, and rebinds `.data`, as third-party optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.data = p.data - group["lr"] * self.trust(p) * p.grad

    def trust(self, p):
        return p.data.norm() / p.grad.norm() if p.ndim >= 2 else 1.0


class GloballyNormed(Lars):
    def trust(self, p):
        gradients = [q.grad for q in self.param_groups[0]["params"] if q.grad is not None]
        return 1 / nn.utils.get_total_norm(gradients)


def by_ndim(model):
    parameters = list(model.parameters())
    return [p for p in parameters if p.ndim >= 2], [p for p in parameters if p.ndim < 2]


def decay_split(model):
    matrices, vectors = by_ndim(model)
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return optim.AdamW(groups, lr=0.01, eps=1e-3, weight_decay=0.5)


OPTIMIZERS = {
    "adadelta": lambda m: optim.Adadelta(m.parameters()),
    "adafactor": lambda m: optim.Adafactor(m.parameters(), lr=0.05),
    "adagrad": lambda m: optim.Adagrad(m.parameters(), initial_accumulator_value=0.3),
    "decay-split": decay_split,
    "lars": lambda m: Lars(m.parameters()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_equal_one_process(layout, name):
    layout.run(lambda config: Twins(config, mlp, OPTIMIZERS[name]).train(4) and None, units=None)


def test_muon_beside_adamw_equals_one_process(layout):
    def optimizers(model):
        matrices, vectors = by_ndim(model)
        return [optim.Muon(matrices, lr=0.02), optim.AdamW(vectors, eps=1e-3)]

    def body(config):
        twins = Twins(config, lambda: mlp(24), optimizers)
        twins.tolerance = {"rtol": 2e-3, "atol": 1e-3}  # Muon itself works in bf16
        twins.train(3, lambda step: regression(step, 64))

    layout.run(body, units=10**6)


@pytest.mark.parametrize("name", ["Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"])
def test_every_sliced_optimizer_takes_over_earlier_state(pools, name):
    def optimizer(model):
        made = getattr(optim, name)(model.parameters(), lr=0.003)
        squared_error(model, regression(50)).backward()
        made.step()
        made.zero_grad()
        return made

    pools(3).run(lambda: Twins(config_of(zero=3), mlp, optimizer).train() and None)


def test_a_group_may_be_added_later(some_layout):
    def body(config):
        twins = Twins(config, mlp, lambda model: adamw(model[3:])).train(1)
        for model, (optimizer,) in (
            (twins.model, twins.optimizers),
            (twins.plain, twins.plain_optimizers),
        ):
            optimizer.add_param_group({"params": model[:3].parameters(), "lr": 0.02})
        twins.train()

    some_layout.run(body)


def test_an_optimizer_built_after_set_up_updates_the_true_weights(some_layout):
    def body(config):
        twins = Twins(config)
        twins.engine.evaluate([regression(0)], squared_error)
        late = sgd(twins.model)
        for step in range(3):
            twins.engine.backward(squared_error(twins.model, regression(step)))
            squared_error(twins.plain, regression(step)).backward()
            for optimizer in (late, *twins.plain_optimizers):
                optimizer.step()
                optimizer.zero_grad()
        assert_close(twins.engine.full_state_dict(), twins.plain.state_dict(), **FP32)

    some_layout.run(body)


def test_an_optimizers_own_edit_between_steps_reaches_the_weights(some_layout):
    def body(config):
        twins = Twins(config).train(1)
        with torch.no_grad():
            for (optimizer,) in (twins.optimizers, twins.plain_optimizers):
                optimizer.param_groups[0]["params"][0].data.mul_(3)
        twins.train(1)
        for (optimizer,) in (twins.optimizers, twins.plain_optimizers):
            optimizer.param_groups[0]["params"][0].data.neg_()
        twins.engine.backward(squared_error(twins.model, regression(0)))
        twins.follow(twins.engine.step(), squared_error(twins.plain, regression(0)))

    some_layout.run(body, precision="bf16")


def test_an_optimizer_that_sums_over_parameters_needs_stage_zero(pools):
    def body():
        with pytest.raises(ConfigError, match=r"GloballyNormed.*zero=0"):
            Twins(config_of(zero=1), mlp, lambda model: GloballyNormed(model.parameters()))
        Twins(config_of(zero=0), mlp, lambda model: GloballyNormed(model.parameters())).train()

    pools(2).run(body)


def keeps_its_own_list(model):
    optimizer = Lars(model.parameters())
    optimizer.kept = list(model.parameters())
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: sgd(mlp()), "not a parameter of the model"),
        (lambda model: [sgd(model), sgd(model)], "more than one"),
        (lambda model: optim.LBFGS(model.parameters()), "LBFGS"),
        (lambda model: optim.SGD, "Optimizer instance"),
        (keeps_its_own_list, "outside its param_groups"),
    ],
)
def test_what_cannot_be_bound_is_refused_and_the_model_is_untouched(pools, make, message):
    def body():
        model = mlp()
        with pytest.raises(ConfigError, match=message):
            shoal.Engine(model, make(model), config_of())
        assert all(type(each) is nn.Parameter for each in model.parameters())

    pools(2).run(body)


def test_a_partial_optimizer_state_cannot_be_saved_by_mistake(pools):
    def body():
        with pytest.raises(shoal.ShoalError, match="this rank alone"):
            Twins(config_of()).optimizers[0].state_dict()

    pools(2).run(body)


def test_step_hooks_see_whole_gradients(some_layout):
    def clip(optimizer, *_):
        nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.01)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.02)

    def body(config):
        twins, calls = Twins(config), []
        for (optimizer,) in (twins.optimizers, twins.plain_optimizers):
            optimizer.register_step_pre_hook(clip)
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
        twins.engine.train_step(regression(0), squared_error)
        squared_error(twins.plain, regression(0)).backward()
        twins.plain_optimizers[0].step()
        twins.check()
        assert len(calls) == 2

    some_layout.run(body)


def test_replicas_stay_equal_under_an_optimizer_that_draws_random_numbers(pools):
    class Noisy(Lars):
        def trust(self, p):
            return torch.rand(())

    def body():
        twins = Twins(config_of(zero=0), mlp, lambda model: Noisy(model.parameters()))
        torch.manual_seed(twins.engine.data_rank)
        twins.engine.train_step(regression(0), squared_error)
        assert_same_on_all_ranks(twins.engine.full_state_dict())

    pools(2).run(body)
