"""Tensor parallelism against one plain process."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.comm import parts
from shoal.errors import ConfigError, MismatchError
from shoal.geometry import Split
from shoal.losses import causal_lm
from tests.pipeline.test_training import resume_and_train
from tests.reference import (
    FP32,
    Twins,
    adamw,
    assert_same_on_all_ranks,
    config_of,
    gpt,
    mean_of,
    regression,
    sgd,
    squared_error,
    tokens,
)
from tests.test_transformers import build, own_loss, padded, task_of, with_lora
from tests.zero.test_fill import on_meta
from tests.zero.test_optimizers import Lars

GPT_PLAN = {
    "tokens": "embedding_rowwise",
    "blocks.*.qkv": "packed_colwise:3",
    "blocks.*.mix": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
}
WITH_PLANS = "qwen2 qwen3 mistral gemma2 phi phi3 olmo2 granite gpt_neox mixtral deepseek_v3"


def split(**options):
    return config_of(**({"tensor": 2} | options))


def lively(make):
    """With weights large enough for attention and biases to matter."""

    def made():
        model = make()
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        return model

    return made


@pytest.mark.one_in(2)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "vit", *WITH_PLANS.split()])
def test_families_equal_one_process(pools, family):
    make, data, loss_fn = task_of(family)

    def alone():
        twins = Twins(split(units=None), lively(make)).train(2, data, loss_fn)
        assert sum(bool(slot.record.split) for slot in twins.engine._custody.weights.slots) > 6
        Twins(split(sequence_parallel=True), lively(make)).train(2, data, loss_fn)

    def sharded():
        config = split(zero=3, transport="collective", clip_norm=0.05, micro_batches=2, units=None)
        Twins(config, lively(make), adamw).train(3, data, loss_fn)

    pools(2).run(alone)
    pools(4).run(sharded)


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_a_users_plan_at_every_stage(pools, zero, transport):
    def body():
        options = {"zero": zero, "transport": transport, "sequence_parallel": zero % 2 == 0}
        Twins(split(tensor_plan=GPT_PLAN, micro_batches=2, **options), gpt).train(
            3, tokens, causal_lm
        )

    pools(4).run(body)


def test_data_tensor_and_pipeline_together(pools):
    def body():
        for schedule, transport, by_token in ("1f1b", "collective", False), ("zb-v", "auto", True):
            options = {"schedule": schedule, "transport": transport, "sequence_parallel": by_token}
            config = split(
                pipeline=2,
                zero=3,
                micro_batches=2,
                clip_norm=0.05,
                recompute=True,
                partition_activations=True,
                **options,
            )
            twins = Twins(config, lively(lambda: build("gpt2")), adamw).train(3, padded, causal_lm)
            assert (twins.engine.data_size, twins.engine.data_rank) == (2, dist.get_rank() // 2 % 2)
            expected = pytest.approx(causal_lm(twins.plain, padded(0))[0].item(), rel=1e-4)
            assert twins.engine.evaluate([twins.share(padded(0))], causal_lm) == expected

    pools(8).run(body)
    pools(8).stop()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_uneven_splits_work_and_heads_that_do_not_divide_raise(pools, ranks, tmp_path):
    def body():
        import transformers as hf

        def gpt2():
            sizes = {"n_embd": 24, "n_layer": 1, "n_head": 12, "n_inner": 31, "n_positions": 16}
            return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=101, **sizes)).eval()

        config, ids = split(tensor=ranks), tokens(0, vocabulary=101)
        twins = Twins(config, lively(gpt2)).train(2, lambda s: tokens(s, 3, 101), own_loss)
        assert_close(twins.model(ids).logits + 0, twins.plain(ids).logits, **FP32)
        twins.engine.export(tmp_path)
        exported = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
        assert_close(exported.state_dict(), twins.plain.state_dict(), **FP32)

        sizes = {"hidden_size": 24, "num_attention_heads": 12, "num_key_value_heads": 2}
        sizes |= {"vocab_size": 101, "intermediate_size": 8, "num_hidden_layers": 1}
        llama = partial(hf.LlamaForCausalLM, hf.LlamaConfig(**sizes))
        if ranks == 2:
            Twins(config, lively(llama)).train(2, tokens, causal_lm)
        else:
            with pytest.raises(ConfigError, match="num_key_value_heads`, which is 2"):
                Twins(config, llama)

    pools(ranks).run(body)


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_whole_weights_stay_bit_identical_under_dropout_and_noise(pools, family, by_token):
    def body():
        torch.manual_seed(0)
        model = build(family)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.3
        whole = [p for name, p in model.named_parameters() if "norm" in name or "ln" in name]
        for parameter in whole:
            parameter.register_hook(lambda gradient: gradient * (1 + 1e-4 * dist.get_rank()))
        engine = shoal.Engine(model, adamw(model), split(sequence_parallel=by_token))
        torch.manual_seed(dist.get_rank())  # a mistake that must do no harm
        for step in range(3):
            engine.train_step(tokens(step), causal_lm)
        assert_same_on_all_ranks([parameter.clone() for parameter in whole])

    pools(2).run(body)


def test_each_rank_draws_its_own_dropout_for_its_own_part(pools):
    def body():
        model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 64), nn.Dropout())
        masks = []
        for dropout in (model[1], model[3]):
            dropout.register_forward_hook(lambda *call: masks.append((call[2] == 0).tolist()))
        engine = shoal.Engine(
            model, sgd(model), split(tensor_plan={"0": "colwise", "2": "rowwise"})
        )
        for _ in range(2):
            engine.train_step(torch.ones(1, 4), lambda model, batch: model(batch).sum())
        return masks[-4:]

    first, second = pools(2).run(body)
    assert [ours == theirs for ours, theirs in zip(first, second, strict=True)] == [False, True] * 2
    assert first[:2] != first[2:]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("loss", ["shoal", "own", "smoothed"])
def test_the_cross_entropy_never_gathers_the_logits(pools, precision, loss):
    def smoothed(model, ids):
        logits = (model(ids).logits[:, :-1] / 2).tanh().flatten(0, 1)
        return F.cross_entropy(
            logits, ids[:, 1:].flatten(), label_smoothing=0.1, reduction="none"
        ).mean()

    def body():
        config = split(precision=precision, loss_scale=64 if precision == "fp16" else None)
        twins = Twins(config, lambda: build("llama"))
        loss_fn = {"shoal": causal_lm, "own": own_loss, "smoothed": smoothed}[loss]
        twins.train(1, tokens, loss_fn)
        with mock.patch.object(parts, "join", wraps=parts.join) as join:
            result = twins.engine.train_step(tokens(1), loss_fn)
        assert [call.args[0].shape[:2] for call in join.call_args_list] == [(1, 3)]
        twins.follow(result, mean_of(loss_fn(twins.plain, tokens(1))))

    pools(2).run(body)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_loss_may_do_anything_with_logits_and_weights(pools):
    def loss_fn(model, ids):
        logits = model(ids[:, :-1])
        loss = (
            Doubled.apply(logits).logsumexp(-1).mean()
            + sum(p.square().sum() for p in model.parameters()) / 99
        )
        logits[..., 0] = -9
        hidden = F.linear(model.positions.weight, model.tokens.weight)
        return loss + hidden.square().mean() + shoal.losses.cross_entropy(logits, ids[:, 1:])[0]

    def body():
        config = split(tensor_plan=GPT_PLAN, zero=3, transport="collective", sequence_parallel=True)
        Twins(config, gpt).train(3, tokens, loss_fn)

    pools(4).run(body)


@pytest.mark.parametrize(
    "edit",
    [
        lambda logits: logits[:, :-1].div_(3),
        lambda logits: logits.view(-1, 29).__setitem__((slice(None), 0), -5),
        lambda logits: logits.data.clamp_(max=0),
    ],
)
def test_an_edit_of_a_view_reaches_the_logits(pools, edit):
    def loss_fn(model, ids):
        edit(logits := model(ids[:, :-1]))
        return shoal.losses.cross_entropy(logits, ids[:, 1:])

    pools(2).run(lambda: Twins(split(tensor_plan=GPT_PLAN), gpt).train(2, tokens, loss_fn) and 0)


class Gated(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.up, self.down, self.fault = nn.Linear(5, 8), nn.Linear(4, 3), fault
        if fault == "hidden by zeros":
            nn.init.zeros_(self.down.weight)

    def forward(self, inputs):
        first, second = self.up(inputs).chunk(2, -1)
        gate = inputs.mean(-1, keepdim=True).sigmoid() if self.fault == "whole gate" else 1
        return self.down(first * second.tanh() * gate)


@pytest.mark.parametrize("fault", ["hidden by zeros", "whole gate"])
def test_faults_that_the_first_forward_pass_does_not_show(pools, fault):
    def body():
        plan = {"up": "packed_colwise" if fault == "whole gate" else "colwise", "down": "rowwise"}
        model = Gated(fault)
        engine = shoal.Engine(model, sgd(model), split(tensor_plan=plan))
        with pytest.raises(ConfigError, match="gives another result"):
            for step in range(9):
                engine.train_step(regression(step), squared_error)

    pools(2).run(body)


def test_weights_and_gradients_keep_their_whole_shapes(pools):
    def body():
        twins = Twins(split(tensor_plan=GPT_PLAN), gpt)
        engine, models = twins.engine, (twins.model, twins.plain)
        twins.train(1, tokens, causal_lm)
        if engine.rank == 1:
            assert_close(twins.model.state_dict(), twins.plain.state_dict(), **FP32)
        view = twins.model.blocks[0].qkv.weight.detach()
        with torch.no_grad():
            for model in models:
                model.blocks[0].qkv.weight[3:20].mul_(2)
                model.blocks[1].qkv.bias.data = torch.arange(36.0) / 36
            with engine.gathered():
                assert_close(twins.model(tokens(0)[:, 1:]), twins.plain(tokens(0)[:, 1:]), **FP32)
                for model in models:
                    model.tokens.weight.mul_(0.5)
        assert_close(view + 0, twins.plain.blocks[0].qkv.weight, **FP32)
        for model in models:
            model.blocks[2].up.requires_grad_(False)
        engine.backward(*causal_lm(twins.model, twins.share(tokens(1))))
        (loss := causal_lm(twins.plain, tokens(1))[0]).backward()
        assert_close(*([p.grad for p in model.parameters()] for model in models), **FP32)
        for model in models:
            model.tokens.weight.grad[20:] = 0
        twins.follow(engine.step(), loss, backward=False)
        twins.check()
        engine.close()
        assert_close(twins.model(tokens(0)[:, 1:]), twins.plain(tokens(0)[:, 1:]), **FP32)

    pools(4).run(body)


def by_shape(model, kind=Lars):
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if not any(p is each for each in matrices)]
    return [torch.optim.Adafactor(rest), kind(matrices)]


muon = partial(by_shape, kind=partial(torch.optim.Muon, lr=0.02))


def test_muon(pools):
    def body():
        twins = Twins(split(tensor_plan=GPT_PLAN), gpt, muon)
        start = twins.plain.blocks[0].up.weight.detach().clone()
        result = twins.engine.train_step(tokens(0), causal_lm)
        twins.follow(result, causal_lm(twins.plain, tokens(0))[0])
        ours, theirs = (model.blocks[0].up.weight - start for model in (twins.model, twins.plain))
        assert (ours - theirs).norm() < 0.05 * theirs.norm()  # it works in bf16

    pools(2).run(body)


def test_whole_tensor_optimizers_see_whole_tensors_and_resume(pools, tmp_path):
    def body():
        twins = Twins(split(tensor_plan=GPT_PLAN, zero=2), gpt, by_shape).train(
            2, tokens, causal_lm
        )
        twins.engine.save(tmp_path).result()
        for config in (config_of(), split(tensor_plan=GPT_PLAN, pipeline=2, schedule="1f1b")):
            twins.restart(config, tmp_path, gpt, by_shape)
            twins.train(1, tokens, causal_lm).engine.save(tmp_path).result()

    pools(4).run(body)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora(pools, family):
    def body():
        make = lively(lambda: with_lora(build(family), target_modules="all-linear"))
        Twins(split(zero=3, transport="collective", recompute=True), make).train(
            3, padded, causal_lm
        )

    pools(4).run(body)


def test_a_meta_model_is_the_same_as_without_a_split(pools):
    def state(config):
        torch.manual_seed(0)
        model = on_meta(lambda: build("bert"))
        return shoal.Engine(model, sgd(model), config).full_state_dict()

    pools(2).run(lambda: assert_close(state(split()), state(config_of()), rtol=0, atol=0))


@pytest.mark.parametrize("split_first", [True, False])
def test_a_checkpoint_moves_between_tensor_and_pipeline_and_three_data_ranks(
    pools, tmp_path, split_first
):
    layouts = [(4, split(pipeline=2)), (3, config_of(zero=3))][:: 1 if split_first else -1]
    for turn, (ranks, config) in enumerate(layouts):
        pools(ranks).run(lambda: resume_and_train(config, tmp_path, 2 * turn))  # noqa: B023


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (None, "GPT has no plan"),
        ({"blocks.*.up": "columns"}, "'columns', which is not known"),
        ({"block.*.up": "colwise"}, "matches nothing"),
        ({"norm": "colwise"}, "does not fit a LayerNorm"),
        ({"tokens": "embedding_colwise", "head": "colwise_gather_output"}, "in two ways"),
        ({"blocks.*.up": "colwise"}, "fails .* when it is split"),
        (GPT_PLAN | {"blocks.*.qkv": "colwise"}, "gives another result"),
        (GPT_PLAN | {"blocks.*.heads": "replicate"}, "gives another result"),
    ],
)
def test_a_plan_that_cannot_work_is_named(pools, plan, message):
    def body():
        with pytest.raises(ConfigError, match=message):
            Twins(split(tensor_plan=plan), gpt).train(1, tokens, causal_lm)

    pools(2).run(body)


def test_a_weight_that_sees_only_a_ranks_heads_must_be_in_the_plan(pools):
    def body():
        twins = Twins(split(tensor_plan={"*.q_norm": "replicate"}), lively(lambda: build("qwen3")))
        with pytest.raises(MismatchError, match=r"different gradients for model\..*q_norm"):
            twins.train(1, tokens, causal_lm)

    pools(2).run(body)


@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_ranks_of_a_group_that_part_ways_are_told(pools, transport):
    def body():
        twins = Twins(split(tensor_plan=GPT_PLAN, transport=transport), gpt)
        with pytest.raises(MismatchError, match="their inputs differ"):
            twins.engine.train_step(tokens(dist.get_rank()), causal_lm)
        with pytest.raises(MismatchError, match="only one of them ran it"):
            twins.engine.memory() if dist.get_rank() else twins.model(tokens(0)[:, 1:])
        with pytest.raises(MismatchError, match="only one of them read its split logits"):
            twins.engine.train_step(tokens(0), peeking)
        twins.train(2, tokens, causal_lm)

    def peeking(model, ids):
        loss = shoal.losses.cross_entropy(logits := model(ids[:, :-1]), ids[:, 1:])
        return loss if dist.get_rank() or logits.argmax() >= 0 else None

    pools(2).run(body)


def test_a_routers_loss_works_and_one_on_a_ranks_part_is_refused(pools):
    def make():
        model = lively(lambda: build("mixtral"))()
        model.config.output_router_logits, model.router_aux_loss_coef = True, 0.5
        return model

    def body():
        Twins(split(), make).train(2, tokens, own_loss)
        twins, seen = Twins(split(tensor_plan=GPT_PLAN), gpt), []
        twins.model.blocks[0].up.register_forward_hook(lambda *call: seen.append(call[2].detach()))
        with pytest.raises(MismatchError, match="different losses"):
            twins.train(1, tokens, lambda *call: causal_lm(*call)[0] + seen.pop().abs().mean())

    pools(2).run(body)


def test_sequence_parallelism_in_a_pipeline(pools):
    config = split(pipeline=2, micro_batches=2, sequence_parallel=True)
    pools(4).run(lambda: Twins(config, lambda: build("llama")).train(2, tokens, causal_lm) and 0)


@given(st.integers(1, 4), st.integers(4, 9), st.integers(1, 3), st.randoms())
def test_the_parts_cover_each_element_once(ranks, length, segments, dice):
    whole, found = torch.arange(length * segments), torch.full((length * segments,), -1)
    for rank in range(ranks):
        mine = Split(0, len(whole), ranks, rank, segments)
        part, cut = parts.take(whole, mine), dice.randint(0, segments)
        for start, stop in (0, cut), (cut, len(part)):
            for offset, place, size in mine.placed(start, stop - start):
                found[place : place + size] += 1 + part[start + offset :][:size]
    assert torch.equal(found, whole)
