"""Pipelines against one plain process."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.comm.mesh import Mesh
from shoal.comm.post import Letter
from shoal.errors import MismatchError, PeerError
from shoal.losses import causal_lm, classification
from shoal.pipeline.schedules import SCHEDULES
from shoal.zero.gradients import Gradients
from shoal.zero.weights import Weights
from tests.comm.test_lane import LateLane
from tests.reference import (
    FP32,
    Twins,
    adamw,
    assert_same_on_all_ranks,
    config_of,
    gpt,
    mlp,
    regression,
    sgd,
    squared_error,
    tokens,
)
from tests.test_transformers import build, images, padded, resnet, task_of, with_lora
from tests.zero.test_fill import on_meta

FAMILIES = ["gpt", "gpt2", "llama", "bert", "vit"]
TRANSPORTS = ["auto", "collective"]
GRIDS = [(4, 2, zero) for zero in range(4)] + [(3, 3, 1)]  # ranks, stages and ZeRO stage


def deep(family):
    """With a layer for each of six stages."""
    make, data, loss_fn = task_of(family)
    return (make if family == "gpt" else lambda: build(family, depth=4)), data, loss_fn


def grid(**options):
    return config_of(**({"pipeline": 2, "zero": 3, "micro_batches": 3} | options))


@pytest.mark.one_in(3)  # each pair of values still meets
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("ranks", "stages", "zero"), GRIDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_pipelines_equal_one_process(pools, family, ranks, stages, zero, schedule):
    make, data, loss_fn = deep(family)
    shift = FAMILIES.index(family) % 2

    def body():
        for turn, (optimizer, clip_norm) in enumerate([(sgd, None), (adamw, 0.05)]):
            options = {"transport": TRANSPORTS[turn - shift], "clip_norm": clip_norm}
            config = grid(pipeline=stages, zero=zero, schedule=schedule, **options)
            Twins(config, make, optimizer).train(3, data, loss_fn)

    pools(ranks).run(body)


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16", "loss_scale": 1024}, {"precision": "bf16", "zero": 0}],
    ids=str,
)
def test_each_stages_gradient_is_scaled_once(pools, options):
    def body():
        twins = Twins(grid(pipeline=3, micro_batches=4, **options), mlp)
        twins.plain_optimizers[0].register_step_pre_hook(lambda *_: look(twins.plain))
        seen = []

        def look(model):
            seen.append([each.grad.clone() for each in model.parameters()])

        twins.optimizers[0].register_step_pre_hook(lambda *_: look(twins.model))
        twins.train()
        assert_close(seen[::2], seen[1::2], **twins.tolerance)

    pools(3).run(body)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tied_weight_stays_one_weight_and_counts_once_in_the_norm(pools, frozen, tmp_path):
    def make():
        model = gpt()
        model.tokens.requires_grad_(not frozen)
        return model

    def body():
        config = grid(schedule="1f1b", clip_norm=0.01)
        twins = Twins(config, make, adamw).train(2, tokens, causal_lm)
        twins.engine.save(tmp_path).result()
        twins.restart(config, tmp_path, make, adamw)
        twins.train(2, tokens, causal_lm)
        assert twins.model.head.weight is twins.model.tokens.weight
        assert twins.model.head.weight._slot.unit.holders == (0, 1)
        assert_same_on_all_ranks(twins.model.head.weight.clone())  # each stage's own copy

    pools(4).run(body)


class Begin(nn.Embedding):
    def forward(self, ids):
        hidden, odd = super().forward(ids), ids.shape[1] % 2
        extras = {"count": ids.shape[1], "odd": bool(odd), "bias": hidden[:, :1] if odd else None}
        return hidden.double() if odd else hidden, ids, ids > 9, extras


class Middle(nn.Linear):
    def forward(self, payload):
        hidden, ids, mask, extras = payload
        assert (ids.dtype, mask.dtype, type(extras["odd"])) == (torch.int64, torch.bool, bool)
        changed = super().forward(hidden.float()) * (1 + mask[..., None]) / extras["count"]
        changed = changed + (ids[..., None] / 29 if extras["bias"] is None else extras["bias"])
        return changed.to(hidden.dtype), ids + 1, ~mask, extras


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_shapes_dtypes_and_payloads_change_with_each_micro_batch(pools, transport):
    def loss_fn(model, ids):
        return model(ids)[0].float().square().mean()

    def body():
        config = grid(pipeline=3, transport=transport)
        twins = Twins(config, lambda: nn.Sequential(Begin(29, 4), Middle(4, 4), Middle(4, 4)))
        for step, rows in enumerate([(2, 3, 1, 2), (3, 3), (1,)]):
            parts = [tokens(step + at, count)[:, step + at :] for at, count in enumerate(rows)]
            result = twins.engine.train_step(iter(parts), loss_fn)
            twins.follow(result, sum(loss_fn(twins.plain, p) * len(p) for p in parts) / sum(rows))
        twins.check()

    pools(3).run(body)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_data_ranks_may_have_any_numbers_of_micro_batches(pools, schedule):
    def loss_fn(model, batch):
        return squared_error(model, batch), len(batch[0]) - 1  # one row has no weight

    def body():
        twins = Twins(grid(schedule=schedule, transport="collective"), lambda: mlp())
        with mock.patch("shoal.pipeline.runner._LONGEST_ROUND", 4):
            for counts in (9, 2), (0, 3), (2, 1):
                parts = [
                    [regression(n + count, 1 + n % 3) for n in range(count)] for count in counts
                ]
                result = twins.engine.train_step(iter(parts[twins.engine.data_rank]), loss_fn)
                pairs = [loss_fn(twins.plain, part) for part in itertools.chain(*parts)]
                twins.follow(result, sum(a * b for a, b in pairs) / sum(b for _, b in pairs))
        twins.check()

    pools(4).run(body)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_deferred_weight_gradients_equal_one_process(pools, kernels, precision):
    def body():
        config = grid(schedule="zb-v", kernels=kernels, precision=precision, transport="collective")
        late, real = [], Gradients._open

        def watched(self, slot):
            late.append(not self.running)
            return real(self, slot)

        with (
            mock.patch("shoal.kernels.linear.SMALLEST_WEIGHT", 0),
            mock.patch("shoal.kernels.embedding.SMALLEST_WEIGHT", 0),
            mock.patch("shoal.comm.lane.lane_for", return_value=LateLane()),
            mock.patch.object(Gradients, "_open", watched),
        ):
            Twins(config, gpt).train(3, lambda step: tokens(step, 8), causal_lm)
        assert late and all(late)

    pools(4).run(body)


def peak_bytes(config):
    """The most gradient and weight bytes that this rank holds at any exchange or write."""
    peaks, real = [0, 0], (Gradients._open, Weights.require)

    def measured(function):
        def call(*args):
            result = function(*args)
            units, gradients = engine._custody.weights.units, engine._custody.accumulation.gradients
            local = [each.flat for each in gradients._buffers.values()]
            held = (
                [*local, *gradients._sums.values(), *(unit.gradient for unit in units)],
                [tensor for unit in units for tensor in (unit.master, unit.weights)],
            )
            for index, tensors in enumerate(held):
                storages = (each.untyped_storage() for each in tensors if each is not None)
                size = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
                peaks[index] = max(peaks[index], size)
            return result

        return call

    model = on_meta(lambda: nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(48))))
    engine = shoal.Engine(model, sgd(model), config)
    with (
        mock.patch.object(Gradients, "_open", measured(real[0])),
        mock.patch.object(Weights, "require", measured(real[1])),
    ):
        engine.train_step(torch.ones(4, 32), lambda model, batch: model(batch).mean())
    return [peak / (32 * 32 * 4) for peak in (peaks[0], peaks[1] or engine.memory().weights)]


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_gradient_and_weight_bytes_fall_with_the_data_size(pools, schedule):
    def layers_held(ranks, zero):
        config = grid(zero=zero, schedule=schedule, transport="collective")
        return [
            max(each) for each in zip(*pools(ranks).run(lambda: peak_bytes(config)), strict=True)
        ]

    assert layers_held(2, 2) == layers_held(2, 3) == [24, 24]  # a rank's half of the 48 layers
    assert layers_held(4, 1)[0] >= 24
    # Half of that, and the two that are being exchanged.
    assert layers_held(4, 2) == [pytest.approx(13, abs=1), 24]
    assert layers_held(4, 3) == [pytest.approx(13, abs=1), 14]


def test_breadth_first_exchanges_once_for_all_micro_batches(pools):
    def exchanges(micro_batches):
        config = grid(schedule="breadth-first", transport="collective", micro_batches=micro_batches)
        twins = Twins(config, gpt)
        roll = twins.engine._mesh.roll
        with mock.patch.object(roll, "_serve", wraps=roll._serve) as served:
            twins.engine.train_step(tokens(0), causal_lm)
        return served.call_count

    pools(4).run(lambda: assert_close(exchanges(4), exchanges(1)))


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_evaluation_reading_and_editing(pools, schedule, tmp_path):
    def predict(model, ids):
        logits = model(ids[:, :-1])
        return {"loss": shoal.losses.cross_entropy(logits, ids[:, 1:]), "last": logits[:, -1]}

    def body():
        twins = Twins(grid(schedule=schedule, transport="collective"), gpt, adamw)
        engine, plain, data = twins.engine, twins.plain, tokens(9, 41)
        twins.train(2, tokens, causal_lm)
        result = engine.evaluate(engine.loader(data, 4, shuffle=False), predict)
        assert result["loss"] == pytest.approx(causal_lm(plain, data)[0].item(), rel=1e-4)
        assert_close(result["last"], predict(plain, data)["last"], **FP32)
        if engine.rank == 3:  # outside a step, the other stages lend their weights
            assert_close(twins.model(data[:, 1:]), plain(data[:, 1:]), **FP32)
            assert_close(twins.model.state_dict(), plain.state_dict(), **FP32)
        with torch.no_grad():
            for model in (twins.model, plain):
                model.blocks[0].up.weight.mul_(0.5)
            with engine.gathered():
                for model in (twins.model, plain):
                    model.blocks[2].up.bias.add_(1)
        twins.train(1, tokens, causal_lm)
        engine.export(tmp_path / "gpt.safetensors")
        assert_close(load_file(tmp_path / "gpt.safetensors"), plain.state_dict(), **FP32)
        engine.close()
        assert_close(twins.model.state_dict(), plain.state_dict(), **FP32)

    pools(4).run(body)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora(pools, checkpointing):
    def make():
        base = build("llama")
        if checkpointing:
            base.gradient_checkpointing_enable()
        return with_lora(base).train()

    def body():
        Twins(grid(transport="collective", units=None), make).train(3, padded, causal_lm)
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None

    pools(4).run(body)


def test_whole_tensor_optimizers_and_replicas(pools):
    def body():
        for replicas in (1, 2):
            config = grid(zero=2, replicas=replicas, schedule="1f1b")
            Twins(config, gpt, lambda model: torch.optim.Adafactor(model.parameters())).train(
                3, tokens, causal_lm
            )

    pools(4).run(body)


def test_an_overflow_on_one_stage_skips_the_step_on_all(pools):
    def body():
        twins = Twins(grid(precision="fp16", loss_scale=8, schedule="1f1b"))
        hook = twins.model[0].weight.register_hook(lambda gradient: gradient * torch.inf)
        assert twins.engine.train_step(regression(0), squared_error).skipped
        hook.remove()
        twins.train()

    pools(2).run(body)


def test_a_meta_model_is_the_same_on_any_layout_and_a_rank_has_only_its_stages(pools):
    def body():
        states = []
        for config in (config_of(), grid(pipeline=3, schedule="1f1b")):
            torch.manual_seed(0)
            model = on_meta(gpt)
            engine = shoal.Engine(model, sgd(model), config)
            states.append(engine.full_state_dict())
        assert_close(*states, rtol=0, atol=0)
        assert [names[-1] for names in engine.stages] == ["blocks.0", "blocks.1", "head"]
        for index, block in enumerate(model.blocks):
            unit = block.up.weight._slot.unit
            assert (unit.weights is not None) == bool(len(unit.master)) == (index == engine.rank)

    pools(3).run(body)


class Counting(nn.BatchNorm1d):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def resume_and_train(config, folder, start):
    twins = Twins(config, lambda: build("gpt2"), adamw)
    for step in range(start):
        causal_lm(twins.plain, tokens(step))[0].backward()
        twins.plain_optimizers[0].step()
        twins.plain.zero_grad()
    twins.engine.load(folder, missing_ok=True)
    assert twins.engine.steps == start
    twins.train(2, tokens, causal_lm).engine.save(folder).result()


@pytest.mark.parametrize("piped_first", [True, False])
def test_a_checkpoint_moves_between_a_pipeline_and_none(pools, tmp_path, piped_first):
    layouts = [(4, grid(schedule="1f1b")), (3, config_of(zero=2))][:: 1 if piped_first else -1]
    for turn, (ranks, config) in enumerate(layouts):
        pools(ranks).run(lambda: resume_and_train(config, tmp_path, 2 * turn))  # noqa: B023


def test_a_resumed_pipeline_is_exact_with_dropout_buffers_and_extra_state(pools, tmp_path):
    def run(folder, stop, seed):
        torch.manual_seed(seed + dist.get_rank())
        model = nn.Sequential(mlp(), nn.Dropout(0.3), nn.Linear(3, 3), Counting(3))
        with shoal.Engine(model, adamw(model), grid(micro_batches=2)) as engine:
            engine.load(folder, missing_ok=True)
            while engine.steps < stop:
                engine.train_step((torch.randn(8, 5), torch.randn(8, 3)), squared_error)
            engine.save(folder)
            state = engine.full_state_dict()
        assert state["3.num_batches_tracked"] == 2 * stop
        return state | {"3._extra_state": model[3].calls if engine.rank < 2 else 2 * stop}

    def body():
        run(tmp_path / "a", 2, seed=0)
        resumed, unbroken = run(tmp_path / "a", 4, seed=7), run(tmp_path / "b", 4, seed=0)
        assert_close(resumed, unbroken, rtol=0, atol=0)

    pools(4).run(body)


def test_stages_draw_alike_between_layers_and_differently_inside_them(pools):
    def loss_fn(model, batch):
        noise = torch.randn_like(batch)  # the first stage's input, and the last one's target
        return F.mse_loss(model(noise), noise)

    class Drawing(nn.Linear):
        def forward(self, inputs):
            if isinstance(self.weight, nn.Parameter):  # not in the dry run
                self.drawn.append(torch.rand(()).item())
            return inputs + 0 * super().forward(inputs)

    def body():
        torch.manual_seed(0)
        Drawing.drawn = []
        model = nn.Sequential(Drawing(3, 3), Drawing(3, 3))
        engine = shoal.Engine(model, sgd(model), grid())
        assert all(engine.train_step(torch.ones(6, 3), loss_fn).loss == 0 for _ in range(2))
        return Drawing.drawn

    assert len(set(itertools.chain(*pools(2).run(body)))) == 12


def test_an_error_in_the_first_step_leaves_the_stages_on_one_scale(pools):
    def body():
        twins, calls = Twins(grid(schedule="1f1b", clip_norm=0.1)), itertools.count()

        def failing(model, batch):
            if dist.get_rank() == 0 and next(calls) == 2:
                raise MemoryError
            return squared_error(model, batch)

        with pytest.raises((MemoryError, PeerError)):
            twins.engine.train_step(regression(0, 24), failing)
        twins.train()

    pools(2).run(body)


@pytest.mark.parametrize("stages", [1, 2])
def test_an_iterator_may_fill_one_buffer_again(pools, stages):
    def body():
        engine, buffer = Twins(grid(pipeline=stages)).engine, torch.zeros(3, 5)
        batches = (buffer.fill_(value) for value in range(4))
        assert engine.evaluate(batches, lambda model, x: 0 * model(x).sum() + x.mean()) == 1.5

    pools(2).run(body)


def test_stages_with_different_batches_are_refused(pools):
    def body():
        twins = Twins(grid())
        with pytest.raises(MismatchError, match="Ranks 0 and 1 have one data_rank"):
            twins.engine.train_step(regression(dist.get_rank()), squared_error)
        with pytest.raises(shoal.ShoalError, match=r"use train_step\(\), not backward"):
            twins.engine.backward(torch.ones(()))
        twins.train()

    pools(2).run(body)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("culprit", [0, 3])
def test_one_ranks_error_raises_on_all_and_training_can_go_on(pools, transport, culprit):
    def body():
        twins, calls = Twins(grid(transport=transport)), itertools.count()

        def failing(model, batch):
            if dist.get_rank() == culprit and next(calls) == 2:
                raise KeyError("no such column")
            return squared_error(model, batch)

        with pytest.raises(KeyError if dist.get_rank() == culprit else PeerError, match="column"):
            twins.engine.train_step(regression(0), failing)
        twins.train()

    pools(4).run(body)


@pytest.mark.parametrize("kind", [*TRANSPORTS, "device"])
def test_sends_do_not_wait_for_the_receiver(pools, kind):
    def body():
        cpu = torch.device("cpu")
        mesh = Mesh(grid(transport="auto" if kind == "device" else kind), cpu)
        mesh.divide()
        post, other = mesh.post(apart=kind == "device"), 1 - mesh.rank  # the GPUs' path, on Gloo
        images = torch.arange(2.0**20).view(4, 4, 256, 256).to(memory_format=torch.channels_last)
        post.expect({other: 3})
        for key in "abc":
            post.send(other, key, Letter(key, [images + mesh.rank, torch.ones(0, 2).bool()]))
        for key in "cab":
            letter = post.receive(other, key)
            assert_close(letter.tensors[0], images + other, check_stride=True)
            assert letter.note == key and letter.tensors[1].shape == (0, 2)
        mesh.roll.meet("the end")
        post.settle()

    pools(2).run(body)


@pytest.mark.parametrize("kind", ["torchvision", "transformers"])
def test_resnet(pools, kind):
    if kind == "torchvision":
        pytest.importorskip("torchvision")

    def make():
        if kind == "torchvision":
            import torchvision

            return torchvision.models.resnet18(num_classes=2)
        return resnet()

    def data(step):
        return F.interpolate(images(step)[0], size=48 + 8 * step), images(step)[1]

    def body():  # one micro-batch, so that batch norm sees what it does in one process
        config = grid(pipeline=3, micro_batches=1)
        Twins(config, lambda: make().double(), adamw).train(
            2, lambda step: (data(step)[0].double(), data(step)[1]), classification
        )

    pools(3).run(body)
