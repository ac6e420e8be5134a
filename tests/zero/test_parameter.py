"""Reading and editing parameters in all the ways that models and their users do."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.errors import MismatchError
from shoal.losses import causal_lm
from tests.reference import (
    Twins,
    adamw,
    config_of,
    gathered_units,
    gpt,
    mlp,
    regression,
    sgd,
    share_of,
    squared_error,
    tokens,
)


@torch.no_grad()
def edit(model):
    model[0].weight.mul_(0.9995)
    model[0].bias.data[2:4] += 0.25
    model[3].weight[1].zero_()
    model[3].weight.detach().t()[4] = 1.0
    nn.init.constant_(model[3].bias, 0.123456)
    torch.clamp(model[5].weight, -0.1, 0.1, out=model[5].weight)
    model.state_dict()["5.bias"].copy_(torch.tensor([1.0, 2.0, 3.0001]))
    model[1].weight.data = model[1].weight.data * 2
    torch._foreach_add_([model[1].bias, model[0].bias], 0.5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_edits_reach_the_master_exactly(layout, precision):
    def body(config):
        twins = Twins(config, mlp, lambda model: torch.optim.SGD(model.parameters(), lr=0.0))
        state = mlp().state_dict()
        for change in (edit, lambda model: model.load_state_dict(state)):
            change(twins.model)
            change(twins.plain)
            twins.train(1)
            assert_close(twins.engine.full_state_dict(), twins.plain.state_dict(), rtol=0, atol=0)

    layout.run(body, precision=precision)


def test_a_view_kept_across_steps_stays_current(some_layout):
    def body(config):
        twins = Twins(config)
        view = twins.model[0].weight.detach()[1]
        twins.train(2)
        assert_close(view + 0, twins.plain[0].weight[1])

    some_layout.run(body)


def test_edits_that_cannot_be_followed_raise(some_layout):
    def body(config):
        twins = Twins(config)
        twins.model.to("cpu").float()
        with pytest.raises(shoal.ShoalError, match="dtype, device and shape"):
            twins.model.half()
        with pytest.raises(ValueError, match="read-only"):
            twins.model[0].weight.detach().numpy()[0] = 0
        with pytest.raises(MismatchError, match=r"rank 0: an edit of 0\.bias"):
            twins.model[0].bias.data.zero_() if dist.get_rank() == 0 else twins.train(1)
        twins.train(1)
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            twins.model[0].bias.zero_()
        with pytest.raises(shoal.ShoalError, match=r"0\.bias.*gathered"):
            twins.train(1)

    some_layout.run(body)


class Outside(nn.Module):
    """Reads weights outside their own modules, and has a method other than `forward`."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(29, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.recurrent = nn.LSTM(8, 8, batch_first=True)
        self.scales = nn.ParameterList(torch.ones(8) for _ in range(3))

    def logits(self, ids):
        transposed = self.embed.weight.T
        hidden = self.embed(ids)
        hidden = self.recurrent(self.attention(hidden, hidden, hidden)[0])[0]
        for scale in self.scales:
            hidden = hidden * scale
        return F.linear(hidden, self.embed.weight) + hidden @ transposed


def test_weights_can_be_used_anywhere(layout):
    def loss_fn(model, ids):
        penalty = sum(each.square().sum() for each in model.parameters())
        return F.cross_entropy(model.logits(ids).mT, ids) + 1e-3 * penalty

    layout.run(lambda config: Twins(config, Outside).train(3, tokens, loss_fn) and None)


def test_training_through_inner_modules_is_synchronised(some_layout):
    def loss_fn(model, batch):
        return F.mse_loss(model[5](model[3].forward(model[0](batch[0]))).float(), batch[1])

    def body(config):
        twins = Twins(config)
        twins.engine.backward(loss_fn(twins.model, share_of(regression(0, 6))))
        twins.follow(twins.engine.step(), loss_fn(twins.plain, regression(0, 6)))
        twins.check()

    some_layout.run(body, precision="bf16")


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Wrapping(nn.Linear):
    def forward(self, inputs):
        return self.wrap(super().forward(inputs.tanh()).view(-1, 1, 5).squeeze(1))


def test_any_kind_of_output_may_be_changed_in_place(layout):
    def model():
        layers = nn.ModuleList(Wrapping(5, 5) for _ in range(6))
        for layer, wrap in zip(layers, [Boxed, Slotted] * 3, strict=True):
            layer.wrap = wrap
        return layers

    def loss_fn(model, batch):
        hidden = batch[0]
        for layer in model:
            hidden = layer(hidden).value
            hidden += 1
        return F.mse_loss(hidden[:, :3], batch[1])

    layout.run(lambda config: Twins(config, model).train(3, regression, loss_fn) and None)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_reused_and_frozen_layers(layout, reentrant):
    def model():
        made = gpt()
        made.blocks[0].requires_grad_(False)
        return made

    def loss_fn(model, ids):
        def forward(ids):
            hidden = model.tokens(ids[:, :-1])
            for index in (0, 1, 1, 2, 1):
                hidden = checkpoint(model.blocks[index], hidden, use_reentrant=reentrant)
            return F.cross_entropy(model.head(hidden).mT, ids[:, 1:])

        return forward(ids) + forward(ids.flip(1))

    layout.run(lambda config: Twins(config, model, adamw).train(3, tokens, loss_fn) and None)


def test_a_gradient_penalty_equals_one_process(some_layout):
    def loss_fn(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean() + squared_error(model, batch)

    some_layout.run(
        lambda c: Twins(c, lambda: mlp(256), adamw).train(2, regression, loss_fn) and None
    )


def test_a_users_gradient_hook_is_honoured(some_layout):
    def body(config):
        twins = Twins(config, lambda: mlp(256), adamw)
        for model in (twins.model, twins.plain):
            model[3].weight.register_hook(lambda gradient: gradient.tril())
        twins.train(2)

    some_layout.run(body)


def test_evaluation_layer_drop_and_errors_leave_nothing_gathered(layout):
    def dropping(skipped, fail=False):
        def loss_fn(model, ids):
            hidden = model.tokens(ids)
            for index, block in enumerate(model.blocks):
                hidden = hidden if index == skipped else block(hidden)
                if fail and index == dist.get_rank() % 2:
                    raise ZeroDivisionError
            return F.cross_entropy(model.head(hidden).mT, ids)

        return loss_fn

    def body(config):
        twins = Twins(config, gpt)
        for skipped in (None, 1, 0):
            twins.train(1, tokens, dropping(skipped))
            twins.engine.evaluate([tokens(0)], dropping(2))
            assert not gathered_units(twins.engine)
            with torch.inference_mode():
                twins.model(tokens(0)[:, :4])
            assert not gathered_units(twins.engine)
            with pytest.raises(
                (ZeroDivisionError, shoal.ShoalError), match=r"^$|ZeroDivisionError"
            ):
                twins.engine.train_step(tokens(0), dropping(None, fail=True))
            assert not gathered_units(twins.engine)
        twins.train(1, tokens, causal_lm)

    layout.run(body)


@pytest.mark.parametrize("frozen", [False, True])
def test_only_a_few_blocks_are_ever_gathered(pools, frozen):
    def body():
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(10)))
        model[1:].requires_grad_(not frozen)
        engine = shoal.Engine(model, sgd(model), config_of(zero=3, transport="collective"))
        storages, most = [], 0

        def count(*_):
            nonlocal most
            storages.extend(
                torch.multiprocessing.reductions.StorageWeakRef(unit.weights.untyped_storage())
                for unit in gathered_units(engine)
            )
            most = max(most, len({each.cdata for each in storages if not each.expired()}))

        for layer in model:
            layer.register_forward_hook(
                lambda _, __, out: count() or (out.register_hook(count) and None)
            )
        engine.train_step(torch.ones(8, 256), lambda model, batch: model(batch).sum())
        assert most == 2

    pools(2).run(body)


def test_ranks_may_generate_different_lengths(some_layout):
    def body(config):
        twins = Twins(config, gpt)
        outputs = []
        for model in (twins.model, twins.plain):
            torch.manual_seed(dist.get_rank())
            outputs.append(model.generate(tokens(0)[:1, :2], 2 + 2 * dist.get_rank(), 1.0))
        assert torch.equal(*outputs)
        twins.train(1, tokens, causal_lm)

    some_layout.run(body)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 4))
        self.single = nn.Parameter(torch.ones(1))
        self.matrix = nn.Parameter(torch.randn(7, 3))
        self.transposed = nn.Parameter(torch.randn(7, 5).t())
        self.precise = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.narrow = nn.Parameter(torch.full((3,), 0.5, dtype=torch.bfloat16))
        self.counts = nn.Parameter(torch.tensor([2**40 + 1, 2]), requires_grad=False)

    def forward(self, inputs):
        hidden = (inputs @ self.transposed).tanh() @ self.matrix * self.scalar + self.single
        return hidden * self.precise + self.narrow + self.empty.sum() + self.counts[1]


def test_odd_parameters(layout):
    def body(config):
        twins = Twins(config, Odd, lambda model: torch.optim.SGD(model.parameters(), lr=0.02))
        twins.tolerance = {"rtol": 1e-2, "atol": 5e-3}  # the plain twin rounds its bf16 parameter
        twins.train()
        assert twins.engine.full_state_dict()["counts"].tolist() == [2**40 + 1, 2]
        assert twins.model.transposed.stride() == (1, 5)

    layout.run(body)


def test_a_channels_last_network_keeps_its_strides(some_layout):
    def model():
        layers = nn.Conv2d(2, 5, 3), nn.ReLU(inplace=True), nn.Conv2d(5, 3, 2), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def images(step):
        return torch.randn(7, 2, 4, 4, generator=torch.Generator().manual_seed(step)), regression(
            step
        )[1]

    def body(config):
        twins = Twins(config, model, adamw).train(3, images)
        assert twins.model[2].weight.is_contiguous(memory_format=torch.channels_last)

    some_layout.run(body)


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 0},
        {"zero": 0, "precision": "bf16", "micro_batches": 2},
        {"zero": 3, "transport": "collective", "recompute": True},
        {"pipeline": 2, "micro_batches": 2},
    ],
    ids=str,
)
def test_wide_convolutions_on_few_pixels(pools, options):
    def model():
        blocks = [nn.Sequential(nn.Conv2d(88, 88, 3, 1, 1), nn.Tanh()) for _ in range(4)]
        layers = nn.Sequential(*blocks), nn.Conv2d(88, 3, 1, 2), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def images(step):
        pixels = torch.randn(7, 88, 2, 2, generator=torch.Generator().manual_seed(step))
        return pixels, regression(step)[1]

    def body():
        twins = Twins(config_of(**options), model).train(2, images)
        if options == {"zero": 0}:
            assert "_Convolution" in str(twins.model[0][0][0](images(0)[0]).grad_fn)

    pools(2).run(body)


def test_an_old_view_can_be_read_inside_gathered(some_layout):
    def body(config):
        twins = Twins(config)
        views = twins.model.state_dict()
        twins.train(1)
        with twins.engine.gathered():
            assert_close(copy.deepcopy(views), twins.plain.state_dict())
        twins.train(1)

    some_layout.run(body)


def test_code_that_bypasses_the_python_api_finds_weights_in_both_passes(some_layout):
    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs, weight)
            with torch._C.DisableTorchFunctionSubclass():
                return inputs * weight

        @staticmethod
        def backward(ctx, gradient):
            inputs, weight = ctx.saved_tensors
            with torch._C.DisableTorchFunctionSubclass():
                return gradient * weight, (gradient * inputs).sum(0)

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(5) + 0.5)

        def forward(self, inputs):
            return Raw.apply(inputs, self.weight)

    some_layout.run(
        lambda c: Twins(c, lambda: nn.Sequential(Scale(), Scale(), mlp())).train() and None
    )


@pytest.mark.one_in(3)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_the_user_compiles_equals_one_process(some_layout, precision):
    def body(config):
        torch.compiler.reset()
        twins = Twins(config)
        forms = {
            twins.model: torch.compile(twins.model, backend="aot_eager"),
            twins.plain: twins.plain,
        }
        twins.train(3, regression, lambda model, batch: squared_error(forms[model], batch))

    some_layout.run(body, micro_batches=2, precision=precision)


def test_function_transforms_equal_one_process(some_layout):
    def loss_fn(model, batch):
        return torch.vmap(torch.func.jacrev(model))(batch[0]).square().mean() + squared_error(
            model, batch
        )

    def model():
        return nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)), nn.Tanh(), nn.Linear(5, 3))

    some_layout.run(lambda config: Twins(config, model).train(2, regression, loss_fn) and None)


def test_forward_mode_derivatives_equal_one_process(some_layout):
    def loss_fn(model, batch):
        with forward_ad.dual_level():
            outputs = model(forward_ad.make_dual(batch[0], torch.ones_like(batch[0])))
            return sum(each.square().mean() for each in forward_ad.unpack_dual(outputs))

    def model():  # wide enough for the kernels
        return nn.Sequential(nn.Linear(5, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3))

    some_layout.run(lambda config: Twins(config, model).train(2, regression, loss_fn) and None)


def test_a_moving_average_in_fp32_follows_a_bf16_model(some_layout):
    def body(config):
        twins = Twins(config)
        means = {model: copy.deepcopy(model) for model in (twins.model, twins.plain)}
        for _ in range(3):
            twins.train(1)
            with torch.no_grad():
                for model, mean in means.items():
                    torch._foreach_lerp_(list(mean.parameters()), list(model.parameters()), 0.5)
        assert_close(*(mean.state_dict() for mean in means.values()), **twins.tolerance)

    some_layout.run(body, precision="bf16")
