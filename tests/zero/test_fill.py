import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.errors import ConfigError
from shoal.losses import causal_lm
from tests.reference import Twins, adamw, config_of, gpt, mlp, sgd, share_of, tokens


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.frequencies.copy_(torch.rand(4))


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.norm = nn.BatchNorm1d(6)
        self.rotary = Rotary()
        self.reset_parameters()

    def reset_parameters(self):
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=0.02)
            layer.bias.data.fill_(0.25)


def on_meta(make):
    with torch.device("meta"):
        return make()


@pytest.mark.parametrize("meta", ["none", "all", "all but rank 0"])
def test_every_rank_starts_as_rank_zero_would_alone(layout, meta):
    def body(config):
        torch.manual_seed(0)
        plain = Parent()
        torch.manual_seed(dist.get_rank())
        real = meta == "none" or (meta != "all" and dist.get_rank() == 0)
        model = Parent() if real else on_meta(Parent)
        engine = shoal.Engine(model, torch.optim.Adagrad(model.parameters()), config)
        assert_close(engine.full_state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert torch.equal(model.rotary.frequencies, plain.rotary.frequencies)

    layout.run(body, precision="bf16")


@pytest.mark.one_in(3)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_tie_survives_the_meta_device(layout, frozen):
    def body(config):
        twins = Twins(config, gpt, adamw)
        twins.engine.close()
        twins.model = on_meta(gpt)
        for model in (twins.model, twins.plain):
            model.head.weight.requires_grad_(not frozen)
        twins.optimizers = [adamw(twins.model)]
        twins.engine = shoal.Engine(twins.model, twins.optimizers, config)
        twins.plain.load_state_dict(twins.engine.full_state_dict())
        assert 0.015 < twins.plain.head.weight.std() < 0.025
        twins.train(3, tokens, causal_lm)
        assert twins.model.head.weight is twins.model.tokens.weight
        twins.engine.close()
        assert twins.model.head.weight.is_meta

    layout.run(body)


def test_no_rank_holds_a_whole_meta_model(pools):
    def body():
        model = on_meta(lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(24))))
        with torch.profiler.profile(profile_memory=True) as profile:
            engine = shoal.Engine(model, sgd(model), config_of(zero=3, transport="collective"))
        events = sorted(
            profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()
        )
        changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
        assert 0.3 < changes.cumsum(0).max() / (24 * 512 * 512 * 4) < 0.5
        engine.train_step(share_of(torch.ones(3, 512)), lambda model, batch: model(batch).sum())

    pools(3).run(body)


def with_bare_parameter():
    model = mlp()
    model.gain = nn.Parameter(torch.ones(3))
    return model


def with_bare_buffer():
    model = mlp()
    model.register_buffer("positions", torch.arange(3), persistent=False)
    return model


def initialised_by_constructor():
    model = mlp()
    nn.init.zeros_(model[5].weight)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_bare_parameter, "No initialiser sets gain"),
        (with_bare_buffer, "No initialiser sets positions"),
        (initialised_by_constructor, r"constructor initialises 5\.weight"),
    ],
)
def test_values_that_the_meta_device_lost_raise_until_init_sets_them(some_layout, make, message):
    def init(model):
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.fill_(2)

    def body(config):
        model = on_meta(make)
        with pytest.raises(ConfigError, match=f"{message}.*init="):
            engine = shoal.Engine(model, sgd(model), config)
            assert make is not with_bare_buffer  # no checkpoint could give that one its values
            engine.train_step(None, None)
        model = on_meta(make)
        engine = shoal.Engine(model, sgd(model), config, init=init)
        assert all((value == 2).all() for value in engine.full_state_dict().values())

    some_layout.run(body)


def test_a_meta_head_on_a_real_body_leaves_the_body_alone(some_layout):
    def body(config):
        torch.manual_seed(0)
        model = mlp()
        expected = model[0].weight.detach().clone()
        model[5] = nn.Linear(7, 3, device="meta")
        state = shoal.Engine(model, sgd(model), config).full_state_dict()
        assert torch.equal(state["0.weight"], expected)
        assert 0 < state["5.weight"].abs().max() < 1

    some_layout.run(body)


def test_a_recurrent_layer_can_start_on_the_meta_device(some_layout):
    def body(config):
        torch.manual_seed(0)
        plain = nn.LSTM(3, 4)
        torch.manual_seed(0)
        model = nn.LSTM(3, 4, device="meta")
        with shoal.Engine(model, sgd(model), config):
            assert_close(model(torch.ones(2, 3)), plain(torch.ones(2, 3)))

    some_layout.run(body)
