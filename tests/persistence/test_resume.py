"""A resumed run is the run that was never stopped, on any layout."""

import dataclasses
import json
import random

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.errors import CheckpointError
from shoal.losses import causal_lm
from tests.reference import (
    Twins,
    adamw,
    config_of,
    gpt,
    mlp,
    regression,
    sgd,
    squared_error,
    tokens,
)
from tests.test_transformers import build, with_lora
from tests.zero.test_fill import on_meta, with_bare_parameter
from tests.zero.test_optimizers import OPTIMIZERS
from tests.zero.test_parameter import Odd


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        inputs, targets = regression(index, 1)
        return inputs[0] + random.random() + np.random.rand() + torch.rand(5), targets[0], index


def noisy_run(config, folder, stop, seed, workers=0):
    """With dropout, shuffling, augmentation, a schedule, an idle weight and a later-frozen one."""
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed + dist.get_rank())
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.3))
    model.idle = nn.Parameter(torch.randn(5))
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    with shoal.Engine(model, optimizer, config, scheduler) as engine:
        extra, log = engine.load(folder, missing_ok=True), []
        assert extra == ({"at": (engine.steps,)} if engine.steps else None)
        for batch in engine.loader(Augmented(), 8, epochs=3, num_workers=workers):
            model[0][0].requires_grad_(engine.steps < 2)
            result = engine.train_step(batch, squared_error)
            log.append(
                (batch[2].tolist(), result.loss.item(), result.lr, engine._updater.progress())
            )
            if engine.steps == stop:
                break
        engine.save(folder, {"at": (engine.steps,)})
        return log, engine.full_state_dict()


def assert_same_run(first, second, unbroken):
    assert first[0] + second[0] == unbroken[0] and len(unbroken[0]) == 6
    assert_close(second[1], unbroken[1], rtol=0, atol=0)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("precision", "stop"), [("fp32", 3), ("bf16", 4), ("fp16", 3)])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(layout, tmp_path, precision, stop):
    def body(config):
        first = noisy_run(config, tmp_path / "a", stop, seed=0)
        second = noisy_run(config, tmp_path / "a", None, seed=50)
        assert_same_run(first, second, noisy_run(config, tmp_path / "b", None, seed=0))
        assert noisy_run(config, tmp_path / "a", None, seed=9)[0] == []  # it has finished

    layout.run(body, precision=precision)


@pytest.mark.slow
def test_new_processes_with_loader_workers_resume_bit_for_bit(pools, tmp_path):
    config = config_of(zero=3)
    first = pools(2).run(lambda: noisy_run(config, tmp_path / "a", 3, 0, workers=1))
    unbroken = pools(2).run(lambda: noisy_run(config, tmp_path / "b", None, 0, workers=2))
    pools(2).stop()
    second = pools(2).run(lambda: noisy_run(config, tmp_path / "a", None, 50, workers=2))
    for runs in zip(first, second, unbroken, strict=True):
        assert_same_run(*runs)


def channels_last():
    layers = (
        nn.Unflatten(1, (5, 1, 1)),
        nn.Conv2d(5, 4, 3, padding=2),
        nn.Conv2d(4, 3, 3),
        nn.Flatten(),
    )
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


CASES = {
    "gpt": (gpt, adamw, tokens, causal_lm),
    "adafactor": (mlp, OPTIMIZERS["adafactor"], regression, squared_error),
    "channels-last": (channels_last, sgd, regression, squared_error),
    "odd": (
        Odd,
        lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.5),
        regression,
        squared_error,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_moves_between_rank_counts_and_stages(pools, tmp_path, case):
    model, optimizer, data, loss_fn = CASES[case]

    def body(config):
        twins = Twins(config, model, optimizer)
        if case == "odd":
            twins.tolerance = {"rtol": 1e-2, "atol": 1e-2}  # the plain twin rounds a bf16 parameter
        twins.engine.load(tmp_path, missing_ok=True)
        for step in range(twins.engine.steps):
            loss = loss_fn(twins.plain, data(step))
            (loss[0] if case == "gpt" else loss).backward()
            twins.plain_optimizers[0].step()
            twins.plain.zero_grad()
        twins.train(1, data, loss_fn).engine.save(tmp_path).result()
        return twins.engine.steps

    layouts = [(3, {"zero": 3}), (2, {"zero": 1, "units": None}), (1, {}), (3, {"zero": 0})]
    layouts += [(4, {"zero": 3, "replicas": 2, "transport": "collective"}), (2, {"zero": 2})]
    for step, (ranks, options) in enumerate(layouts, start=1):
        assert (
            pools(ranks).run(lambda options=options: body(config_of(**options))) == [step] * ranks
        )


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_checkpoint_has_every_byte_once_and_reads_without_shoal(some_layout, tmp_path):
    def model():
        return shoal.demo.model.GPT(vocabulary=8000, context=8, width=128, depth=1, heads=2)

    def body(config):
        engine = Twins(config, model, adamw).engine
        engine.train_step(tokens(0), causal_lm)
        return engine.save(tmp_path).result(), engine.full_state_dict()

    directory, weights = some_layout.run(body, precision="bf16")[0]
    assert bytes_in(tmp_path) <= 12.1 * sum(each.numel() for each in model().parameters())
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["model"]["parameters"]["tokens.weight"] == ["head.weight"]
    for name in manifest["model"]["parameters"]:
        entry = manifest["tensors"][f"model/{name}"]
        whole = np.full(entry["shape"], np.nan, entry["dtype"])
        for piece in entry["pieces"]:
            box = tuple(
                slice(a, a + n) for a, n in zip(piece["start"], piece["shape"], strict=True)
            )
            whole[box] = safetensors.numpy.load_file(directory / piece["file"])[piece["key"]]
        assert np.array_equal(whole, weights[name].numpy())


def test_frozen_weights_are_written_once_until_they_change(some_layout, tmp_path):
    def model():
        made = with_lora(build("llama"))
        made.ballast = nn.Parameter(torch.randn(500_000), requires_grad=False)
        return made

    def body(config):
        sizes = []
        for action in ("first", "resumed", "edited", "again"):
            if action in ("first", "resumed"):
                twins = Twins(config, model, adamw)
                twins.engine.load(tmp_path, missing_ok=True)
            twins.engine.train_step(tokens(0), causal_lm)
            if action == "edited":
                twins.model.ballast.data.mul_(2)
            before = set(tmp_path.rglob("*.safetensors"))
            expected = twins.engine.full_state_dict()
            twins.engine.save(tmp_path, keep=1).result()
            sizes.append(
                sum(p.stat().st_size for p in tmp_path.rglob("*.safetensors") if p not in before)
            )
        assert [size > 2e6 for size in sizes] == [True, False, True, False] and max(
            sizes[1::2]
        ) < 1e5
        assert bytes_in(tmp_path) < 2.5e6 + 2e6  # the first frozen file also holds the live base
        fresh = Twins(dataclasses.replace(config, zero=0), model, adamw).engine
        fresh.load(tmp_path)
        assert_close(fresh.full_state_dict(), expected, rtol=0, atol=0)

    some_layout.run(body)


def test_a_checkpoint_fills_what_no_initialiser_can(some_layout, tmp_path):
    def body(config):
        twins = Twins(config, with_bare_parameter).train(1)
        twins.engine.save(tmp_path).result()
        model = on_meta(with_bare_parameter)
        engine = shoal.Engine(model, None, config)
        engine.load(tmp_path)
        assert_close(engine.full_state_dict(), twins.engine.full_state_dict(), rtol=0, atol=0)

    some_layout.run(body)


def with_extra_layer():
    return mlp().append(nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [
        (lambda: mlp(8), sgd, r"0\.weight \(\(7, 5\) there, \(8, 5\) here\)"),
        (with_extra_layer, sgd, r"missing: 6\.weight, 6\.bias"),
        (lambda: mlp()[:4], sgd, r"not in the model: 5\.weight"),
        (mlp, adamw, r"SGD.*AdamW.*weights_only"),
        (mlp, lambda model: sgd(model[:4]), r"group 0 differs in 5\.bias"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(pools, tmp_path, model, optimizer, message):
    def body():
        saved = Twins(config_of()).train(1).engine
        saved.save(tmp_path).result()
        engine = Twins(config_of(zero=3), model, optimizer).engine
        before = engine.full_state_dict()
        with pytest.raises(CheckpointError, match=message):
            engine.load(tmp_path)
        assert_close(engine.full_state_dict(), before, rtol=0, atol=0)
        engine.load(tmp_path, strict=False)
        stored = saved.full_state_dict()
        fitting = {k: v for k, v in stored.items() if k in before and v.shape == before[k].shape}
        assert_close(engine.full_state_dict(), before | fitting, rtol=0, atol=0)
        assert fitting and engine.steps == 0

    pools(2).run(body)


class NoisyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in range(14))


@pytest.mark.parametrize("make", [Augmented, NoisyStream])
def test_other_passes_and_loaders_do_not_disturb_a_resume(pools, tmp_path, make):
    def run(folder, stop):
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(0)
        engine, log = Twins(config_of()).engine, []
        alike, loader = (engine.loader(make(), 4, epochs=2) for _ in range(2))
        assert len(list(loader)) == len(list(alike))
        engine.load(folder, missing_ok=True)
        for batch in loader:
            log.append((batch[2].tolist(), engine.train_step(batch, squared_error).loss.item()))
            if engine.steps == stop:
                engine.save(folder).result()
                break
        return log

    def body():
        unbroken = run(tmp_path / "a", None)
        assert run(tmp_path / "b", 3) + run(tmp_path / "b", None) == unbroken and len(unbroken) == 8

    pools(2).run(body)


def test_a_scheduler_that_wraps_another_resumes(pools, tmp_path):
    class WarmUp(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.after = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
            self.ramp = lambda step: min(1, (1 + step) / 3)
            super().__init__(optimizer)

        def get_lr(self):
            self.after.last_epoch += 1
            return [rate * self.ramp(self.last_epoch) for rate in self.after.get_lr()]

    def body():
        first, second = (Twins(config_of(), mlp, sgd, WarmUp) for _ in range(2))
        first.train(2).engine.save(tmp_path).result()
        second.engine.load(tmp_path)
        for _ in range(3):
            rates = {
                each.engine.train_step(regression(0), squared_error).lr for each in (first, second)
            }
            assert len(rates) == 1

    pools(1).run(body)
