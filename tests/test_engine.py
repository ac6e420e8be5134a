"""The promise: real ranks train to the result of one plain process."""

import copy
import dataclasses
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.losses import causal_lm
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
    share_of,
    squared_error,
    tokens,
)


@pytest.mark.parametrize(("optimizer", "clip_norm"), [(sgd, None), (adamw, 0.05)])
def test_a_tied_gpt_equals_one_process(layout, optimizer, clip_norm):
    def body(config):
        twins = Twins(config, gpt, optimizer).train(4, tokens, causal_lm)
        assert twins.model.head.weight is twins.model.tokens.weight

    layout.run(body, clip_norm=clip_norm, micro_batches=2, units=None)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bit_gradients_are_scaled_once(layout, precision):
    scale = 1024 if precision == "fp16" else None
    layout.run(
        lambda config: Twins(config).train() and None,
        precision=precision,
        loss_scale=scale,
        micro_batches=2,
    )


@pytest.mark.parametrize("zero", range(4))
def test_one_rank_equals_one_process(pools, zero):
    config = config_of(zero=zero, micro_batches=3, clip_norm=0.1)
    pools(1).run(lambda: Twins(config, gpt, adamw).train(3, tokens, causal_lm) and None)


@pytest.mark.parametrize("transport", ["auto", "collective"])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_hybrid_sharding_equals_one_process(pools, zero, transport):
    config = config_of(zero=zero, transport=transport, replicas=2, micro_batches=2, clip_norm=0.1)

    def body():
        twins = Twins(config, gpt, sgd).train(3, lambda step: tokens(step, 11), causal_lm)
        memory = twins.engine.memory()
        assert memory.optimizer < 0.7 * 4 * sum(each.numel() for each in twins.plain.parameters())

    pools(4).run(body)


def test_a_wide_model_equals_one_process_through_the_fast_kernels(some_layout):
    def model():
        return shoal.demo.model.GPT(vocabulary=300, context=8, width=256, depth=1, heads=2)

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.01)

    def body(config):
        for precision in ("fp32", "bf16"):
            twins = Twins(dataclasses.replace(config, precision=precision), model, optimizer)
            twins.train(2, lambda step: tokens(step, 12, 300), causal_lm)

    some_layout.run(body, micro_batches=2)


def test_runs_repeat_bit_for_bit(some_layout):
    def body(config):
        runs = [Twins(config, gpt, adamw).train(3, tokens, causal_lm) for _ in range(2)]
        assert_close(*(run.engine.full_state_dict() for run in runs), rtol=0, atol=0)

    some_layout.run(body, micro_batches=2)


def test_ranks_with_no_rows_add_nothing(layout):
    layout.run(
        lambda config: Twins(config).train(3, lambda step: regression(step, 1 + step)) and None,
        micro_batches=2,
    )


def test_ranks_may_pass_different_numbers_of_micro_batches(layout):
    def body(config):
        twins = Twins(config)
        for step in range(3):
            ranks = range(dist.get_world_size())
            parts = [
                [regression(100 * step + 10 * r + i, 2 + i) for i in range(2 * r + 1)]
                for r in ranks
            ]
            result = twins.engine.train_step(iter(parts[dist.get_rank()]), squared_error)
            whole = [torch.cat(column) for column in zip(*sum(parts, []), strict=True)]  # noqa: RUF017
            twins.follow(result, squared_error(twins.plain, whole))
        twins.check()

    layout.run(body)


def test_the_rate_follows_the_plain_schedule(layout):
    def optimizer(model):
        first, *rest = model.parameters()
        groups = [{"params": [first], "lr": 0.2}, {"params": [], "lr": 0.3}, {"params": rest}]
        return torch.optim.SGD(groups, lr=0.05)

    def body(config):
        twins = Twins(config, mlp, optimizer, lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5))
        twins.train(5)
        assert [group["lr"] for group in twins.optimizers[0].param_groups] == [0.05, 0.075, 0.0125]

    layout.run(body, micro_batches=3)


def test_full_state_dict_is_a_copy_with_ties_and_buffers(some_layout):
    def body(config):
        model = gpt()
        model.register_buffer("count", torch.tensor(3))
        engine = shoal.Engine(model, sgd(model), config)
        state = engine.full_state_dict()
        assert state["head.weight"].data_ptr() == state["tokens.weight"].data_ptr()
        assert {value.dtype for value in state.values()} == {torch.float32, torch.int64}
        kept = copy.deepcopy(state)
        for value in state.values():
            value.zero_()
        assert_close(engine.full_state_dict(), kept, rtol=0, atol=0)

    some_layout.run(body, precision="bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gathered_gives_an_ordinary_model_and_keeps_one_ranks_edits(some_layout, precision):
    def body(config):
        twins = Twins(config).train(1)
        before = twins.engine.full_state_dict()
        with twins.engine.gathered() as model:
            assert all(type(each) is nn.Parameter for each in model.parameters())
            assert_close(model.state_dict(), before, rtol=0, atol=0)
            assert_close(twins.engine.full_state_dict(), before, rtol=0, atol=0)
            assert model(regression(0)[0]).dtype == torch.float32
            with pytest.raises(shoal.ShoalError, match="inside gathered"):
                twins.engine.step()
            if dist.get_rank() == 1:
                model[0].weight.data.mul_(1.001)
                model[3].bias.data = torch.ones(7)
        before["0.weight"] *= 1.001
        before["3.bias"].fill_(1)
        assert_close(twins.engine.full_state_dict(), before, rtol=0, atol=0)
        twins.plain.load_state_dict(before)
        twins.train(2)

    some_layout.run(body, precision=precision)


def test_plain_saving_and_copying_give_whole_weights_at_their_true_size(some_layout):
    def body(config):
        twins = Twins(config, lambda: mlp(64)).train(1)
        torch.save(twins.model[0].state_dict(), file := io.BytesIO())
        assert file.tell() < 64 * 6 * 4 + 2500
        file.seek(0)
        assert_close(torch.load(file), twins.plain[0].state_dict(), **FP32)
        twin = copy.deepcopy(twins.model)
        assert all(type(each) is nn.Parameter for each in twin.parameters())
        expected = twins.plain(regression(0)[0])
        twins.train(1)
        assert_close(twin(regression(0)[0]), expected, **FP32)

    some_layout.run(body)


def test_close_frees_everything_and_returns_the_model(some_layout):
    def live_bytes():
        gc.collect()
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        return sum(
            each.untyped_storage().nbytes() for each in tensors if type(each) is torch.Tensor
        )

    def shared_mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:shoal")

    def body(config):
        start = live_bytes(), shared_mappings()
        model, engines = mlp(), []
        for _ in range(5):
            engines.append(engine := shoal.Engine(model, adamw(model), config))
            engine.train_step(share_of(regression(0)), squared_error)
            masters = [weakref.ref(unit.master) for unit in engine._custody.weights.units]
            trained = engine.full_state_dict()
            engine.close()
            assert all(master() is None for master in masters)
            assert_close(model.state_dict(), trained, rtol=0, atol=0)
        del trained
        assert live_bytes() - start[0] < 100  # each closed engine keeps one number
        assert shared_mappings() == start[1]
        squared_error(model, regression(0)).backward()
        assert model[0].weight.grad.dtype == torch.float32
        with pytest.raises(shoal.ShoalError, match="closed"):
            engine.step()

    some_layout.run(body, precision="bf16")


def test_an_engine_that_is_dropped_with_its_model_is_collected(some_layout):
    def body(config):
        twins = Twins(config).train(1)
        master = weakref.ref(twins.engine._custody.weights.units[0].master)
        del twins
        gc.collect()
        assert master() is None

    some_layout.run(body)


def test_a_frozen_teacher_serves_a_student_with_uneven_micro_batches(some_layout):
    def body(config):
        twins = Twins(config)
        plain_teacher = mlp()
        teacher = shoal.Engine(copy.deepcopy(plain_teacher), None, config)
        teachers = {twins.model: teacher.model, twins.plain: plain_teacher}

        def loss_fn(model, batch):
            return F.mse_loss(model(batch[0]), teachers[model](batch[0]))

        twins.train(3, lambda step: regression(step, 4), loss_fn)
        with pytest.raises(shoal.ShoalError, match="needs an optimizer"):
            teacher.train_step(regression(0), squared_error)

    some_layout.run(body, micro_batches=2)


def test_a_generators_loss_leaves_the_critic_alone(some_layout):
    def body(config):
        generator, critic = Twins(config), Twins(config, lambda: nn.Linear(3, 1))
        for step in range(3):
            noise, real = regression(step, 6)
            generator.engine.backward(critic.model(generator.model(share_of(noise))).mean())
            loss = critic.plain(generator.plain(noise)).mean()
            generator.follow(generator.engine.step(), loss)
            critic.plain.zero_grad()
            critic.engine.backward(critic.model(share_of(real)).square().mean())
            critic.follow(critic.engine.step(), critic.plain(real).square().mean())
        generator.check()
        critic.check()

    some_layout.run(body)


def test_each_stage_shards_what_it_says(pools):
    def body():
        sizes = []
        for zero in range(4):
            twins = Twins(config_of(zero=zero, transport="collective"), lambda: mlp(300), adamw)
            twins.engine.backward(squared_error(twins.model, regression(0)))
            gradients = twins.engine._custody.accumulation.gradients
            units = twins.engine._custody.weights.units
            held = [each.flat for each in gradients._buffers.values()]
            held += [unit.gradient for unit in units if unit.gradient is not None]
            twins.engine.step()
            weights = [unit.master if unit.weights is None else unit.weights for unit in units]
            state = [each["exp_avg"] for each in twins.optimizers[0].state.values()]
            total = sum(each.numel() for each in twins.plain.parameters())
            sizes.append(
                [round(3 * sum(map(len, kind)) / total) for kind in (state, held, weights)]
            )
            memory = twins.engine.memory()
            assert memory.this_rank / memory.unsharded == pytest.approx(
                [1, 2 / 3, 1 / 2, 1 / 3][zero], abs=0.01
            )
        assert sizes == [[3, 3, 3], [1, 3, 3], [1, 1, 3], [1, 1, 1]]

    pools(3).run(body)


def test_batch_norm_statistics_are_rank_zeros_when_read(some_layout):
    def body(config):
        model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        engine = shoal.Engine(model, sgd(model), config)
        engine.train_step(share_of(regression(0, 12)), squared_error)
        assert_same_on_all_ranks(engine.full_state_dict())
        assert model[1].running_mean.abs().sum() > 0
        with engine.gathered():
            if dist.get_rank() == 1:
                model[1].running_mean.fill_(2)
        assert (model[1].running_mean == 2).all()

    some_layout.run(body, precision="bf16")


def test_a_newcomers_mistakes_are_named(pools, tmp_path):
    def body():
        optimizer = sgd(model := mlp())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        engine = shoal.Engine(model, optimizer, config_of(), scheduler)
        with pytest.raises(shoal.ShoalError, match=r"called with \(model, batch\)"):
            engine.train_step(regression(0), torch.nn.MSELoss())
        torch.save({}, tmp_path / "old.pt")
        with pytest.raises(shoal.ShoalError, match="load_state_dict"):
            engine.load(tmp_path / "old.pt")
        engine.train_step(regression(0), squared_error)
        scheduler.step()
        with pytest.raises(shoal.ShoalError, match=r"Remove scheduler\.step"):
            engine.train_step(regression(1), squared_error)

    pools(1).run(body)
    with pytest.raises(shoal.ShoalError, match="nearest is micro_batches"):
        shoal.Config(gradient_accumulation=2)
