import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.losses import classification
from tests.reference import FP32, Twins, adamw, regression, sgd, share_of, squared_error


class Scalar(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(40, dtype=dtype))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.out = nn.Linear(5, 3)

    def forward(self, inputs, route):
        for index in route:
            inputs = self.layers[index](inputs).tanh()
        return self.out(inputs)


def train_on_routes(twins, route_of):
    for step in range(3):
        batch = regression(step, 6)

        def loss(model, rank, step=step, batch=batch):
            inputs, targets = share_of(batch, rank)
            return F.mse_loss(model(inputs, route_of(rank, step)), targets)

        twins.engine.backward(loss(twins.model, dist.get_rank()))
        losses = [loss(twins.plain, rank) for rank in range(dist.get_world_size())]
        twins.follow(twins.engine.step(), sum(losses) / len(losses))
    twins.check()


def test_any_number_of_backward_calls_make_one_step(layout):
    def body(config):
        twins = Twins(config)
        for step, count in enumerate([1, 3, 2]):
            batches = [regression(10 * step + call, 6) for call in range(count)]
            for batch in batches:
                twins.engine.backward(squared_error(twins.model, share_of(batch)))
            loss = sum(squared_error(twins.plain, batch) for batch in batches) / count
            twins.follow(twins.engine.step(), loss)
        twins.check()

    layout.run(body)


def test_losses_count_by_their_tokens(layout):
    def data(step):
        generator = torch.Generator().manual_seed(step)
        labels = torch.randint(3, (4, 20), generator=generator)
        labels[torch.arange(20) >= torch.tensor([[1], [7], [0], [20]])] = -100
        return torch.randn(4, 20, 5, generator=generator), labels

    def by_hand(model, batch):  # 0/0 for the row with no tokens, and so is its gradient
        losses = F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none")
        counted = batch[1] != -100
        return (losses * counted).sum() / counted.sum(), counted.sum()

    def body(config):
        Twins(config).train(3, data, by_hand)
        Twins(config).train(3, data, classification)

    layout.run(body, micro_batches=2)


def test_a_bare_mean_over_ignored_labels_raises_on_every_rank(some_layout):
    def body(config):
        twins = Twins(config)
        labels = torch.tensor([0, -100 if dist.get_rank() == 1 else 1])
        with pytest.raises(shoal.ShoalError, match=r"ignored labels.*shoal\.losses"):
            twins.engine.train_step(
                (torch.randn(2, 5), labels), lambda model, b: F.cross_entropy(model(b[0]), b[1])
            )
        twins.train()

    some_layout.run(body)


def test_ranks_may_run_layers_in_different_orders(layout):
    routes = [(0, 1, 2, 3), (3, 2, 1, 0), (1, 1, 3)]
    layout.run(lambda config: train_on_routes(Twins(config, Branches), lambda r, _: routes[r]))


def test_an_idle_layer_is_not_updated_and_one_used_by_one_rank_is(layout):
    def body(config):
        twins = Twins(config, Branches, adamw)
        before = twins.engine.full_state_dict()["layers.3.weight"]
        train_on_routes(twins, lambda rank, step: (0, 1) if rank else (0,) if step else (2,))
        assert torch.equal(twins.engine.full_state_dict()["layers.3.weight"], before)

    for units in (1, 10**6):
        layout.run(body, units=units)


def test_an_idle_parameter_does_not_keep_whole_gradients_at_stage_two(pools):
    def body():
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(12)))
        for layer in model:
            layer.idle = nn.Parameter(torch.ones(1))
        engine = shoal.Engine(model, sgd(model), shoal.Config(zero=2, units=1, device="cpu"))
        inputs, held = torch.ones(1, 5, requires_grad=True), []
        inputs.register_hook(
            lambda _: held.append(len(engine._custody.accumulation.gradients._buffers))
        )
        engine.backward(model(inputs).sum())
        assert held == [2]
        engine.step()

    pools(2).run(body)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_freezing_and_unfreezing_take_effect(layout, precision):
    def model():
        from tests.reference import mlp

        made = mlp()
        made[0].requires_grad_(False)
        return made

    def body(config):
        twins = Twins(config, model).train(2)
        for each in (twins.model, twins.plain):
            each[0].requires_grad_(True)
        twins.train(2)
        for each in (twins.model, twins.plain):
            each[3].requires_grad_(False)
        twins.train(2)

    layout.run(body, precision=precision)


@pytest.mark.parametrize("loaded_in", [torch.float32, torch.bfloat16])
def test_small_updates_reach_the_master(some_layout, loaded_in):
    def body(config):
        model = Scalar(loaded_in).requires_grad_(False)
        engine = shoal.Engine(model, torch.optim.SGD(model.parameters(), lr=1e-4), config)
        model.requires_grad_(True)
        for _ in range(100):
            engine.backward(model.weight.sum())
            engine.step()
        assert_close(engine.full_state_dict()["weight"], torch.full((40,), 0.99), rtol=0, atol=1e-5)
        assert model.weight.dtype == torch.bfloat16

    some_layout.run(body, precision="bf16" if loaded_in == torch.float32 else "fp32")


def test_sixteen_bit_gradients_are_summed_in_fp32(layout):
    def body(config):
        model = Scalar()
        engine = shoal.Engine(model, torch.optim.SGD(model.parameters(), lr=1.0), config)
        ranks, gradient = dist.get_world_size(), 1.0 if dist.get_rank() else 1024.0
        calls = 512 if config.transport == "auto" else 1 + 40 * dist.get_rank()
        for _ in range(calls):
            engine.backward(model.weight.sum() * gradient)
        engine.step()
        counts = [512] * ranks if config.transport == "auto" else [1, 41, 81][:ranks]
        expected = 1 - (1024 * counts[0] + sum(counts[1:])) / sum(counts)
        assert_close(
            engine.full_state_dict()["weight"], torch.full((40,), expected), rtol=1e-6, atol=0
        )

    layout.run(body, precision="bf16")


def test_grad_can_be_read_edited_and_clipped(layout):
    def body(config):
        twins = Twins(config)
        assert twins.model[0].weight.grad is None
        for step in range(3):
            batch = regression(step, 6)
            twins.engine.backward(squared_error(twins.model, share_of(batch)))
            loss = squared_error(twins.plain, batch)
            loss.backward()
            norms = []
            for model in (twins.model, twins.plain):
                model[0].weight.grad *= 0.5
                model[0].bias.grad.data[0] = 0
                model[3].bias.grad = None
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            assert_close(*norms, **FP32)
            twins.follow(twins.engine.step(), loss, backward=False)
        twins.check()

    layout.run(body)


def test_grad_is_unscaled_and_can_be_read_by_one_rank_or_between_calls(some_layout):
    def body(config):
        twins = Twins(config)
        batches = [regression(call, 6) for call in range(2)]
        for count, batch in enumerate(batches, start=1):
            twins.engine.backward(squared_error(twins.model, share_of(batch)), weight=6)
            twins.plain.zero_grad()
            loss = sum(squared_error(twins.plain, each) for each in batches[:count]) / count
            loss.backward()
            if count == 1 or dist.get_rank() == 0:
                through_optimizer = twins.optimizers[0].param_groups[0]["params"][0].grad
                assert_close(through_optimizer, twins.plain[0].weight.grad, **twins.tolerance)
        twins.follow(twins.engine.step(), loss, backward=False)
        twins.check()

    some_layout.run(body, precision="fp16", loss_scale=1024)


def test_different_edits_of_grad_raise(some_layout):
    def body(config):
        twins = Twins(config)
        twins.engine.backward(squared_error(twins.model, regression(0)))
        if dist.get_rank() == 0:
            twins.model[0].weight.grad.mul_(2)
        with pytest.raises(shoal.ShoalError, match=r"gradient of 0\.weight differently"):
            twins.engine.step()

    some_layout.run(body)


def test_zero_grad_drops_what_has_accumulated(some_layout):
    def body(config):
        twins = Twins(config)
        for owner in (twins.model, twins.optimizers[0]):
            twins.engine.backward(squared_error(twins.model, regression(99)))
            owner.zero_grad()
            twins.train(1)

    some_layout.run(body)


def test_bypassing_the_engine_raises(some_layout):
    def body(config):
        twins = Twins(config)
        with pytest.raises(shoal.ShoalError, match=r"engine\.backward"):
            squared_error(twins.model, regression(0)).backward()
        with pytest.raises(shoal.ShoalError, match=r"engine\.step"):
            twins.optimizers[0].step()
        with pytest.raises(shoal.ShoalError, match=r"needs an engine\.backward"):
            twins.engine.step()
        with pytest.raises(shoal.ShoalError, match="no trainable parameter"):
            twins.engine.train_step(regression(0), lambda *batch: squared_error(*batch).detach())
        twins.train()

    some_layout.run(body)


def test_a_graph_from_before_a_step_is_refused(some_layout):
    def body(config):
        twins = Twins(config)
        stale = squared_error(twins.model, regression(0))
        twins.train(1)
        with pytest.raises((RuntimeError, shoal.ShoalError), match="inplace operation"):
            twins.engine.backward(stale)

    some_layout.run(body)


def test_zeroing_in_place_drops_the_losses_weight_too(some_layout):
    def body(config):
        twins = Twins(config)
        twins.engine.backward(squared_error(twins.model, regression(99)))
        twins.model.zero_grad(set_to_none=False)
        twins.train(1)

    some_layout.run(body)


def test_a_look_at_grad_does_not_lose_a_later_calls_gradient(some_layout):
    def body(config):
        twins, (inputs, _) = Twins(config, Branches), regression(0)
        for route in ((0,), (1,)):
            twins.engine.backward(twins.model(inputs, route).mean())
            assert route == (1,) or twins.model.layers[1].weight.grad is None
        loss = (twins.plain(inputs, (0,)).mean() + twins.plain(inputs, (1,)).mean()) / 2
        twins.follow(twins.engine.step(), loss)
        twins.check()

    some_layout.run(body)


def test_an_auxiliary_loss_injected_in_backward_keeps_its_scale(some_layout):
    class Inject(torch.autograd.Function):  # as mixture-of-experts routers do
        @staticmethod
        def forward(ctx, output, auxiliary):
            return output.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, torch.ones(())

    def loss_fn(model, batch):
        output = model(batch[0])
        return F.mse_loss(Inject.apply(output, output.square().mean()), batch[1])

    some_layout.run(lambda c: Twins(c).train(3, regression, loss_fn) and None, micro_batches=2)
