"""Against real DeepSpeed."""

import argparse
import collections
import json
import os
import pathlib

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

import shoal
from shoal.checkpoint.deepspeed import Imported
from shoal.cli import app
from shoal.errors import CheckpointError
from shoal.precision import LossScale
from tests.deepspeed.scripts import Language, config_of, ours, pipeline, real, start, train

CLOSE = {"rtol": 0, "atol": 1e-4}
WARM = {"warmup_num_steps": 6}
SCHEDULERS = [
    ("WarmupLR", WARM | {"warmup_min_lr": 0.001}),
    ("WarmupDecayLR", WARM | {"total_num_steps": 16, "warmup_max_lr": 0.02}),
    ("WarmupCosineLR", WARM | {"total_num_steps": 16, "warmup_type": "linear"}),
    (
        "OneCycle",
        {"cycle_min_lr": 0.001, "cycle_max_lr": 0.02, "cycle_first_step_size": 5}
        | {"cycle_second_step_size": 7, "cycle_second_stair_count": 3, "decay_step_size": 2}
        | {"decay_lr_rate": 0.5, "decay_mom_rate": 0.01},
    ),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_staircase": True}),
]


def scheduled(index):
    return {"scheduler": dict(zip(("type", "params"), SCHEDULERS[index], strict=True))}


@pytest.mark.parametrize("scheduler", range(len(SCHEDULERS)))
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.one_in(3)
def test_one_script_gives_the_same_losses(theirs, pools, stage, scheduler):
    config = config_of(stage, **scheduled(scheduler))
    expected = theirs.run(lambda: train(start(real(), config), 20))[0]
    assert_close(pools(2).run(lambda: train(start(ours(), config), 20))[0], expected, **CLOSE)
    assert expected[-5:].mean() < expected[:5].mean() - 0.1


def test_sums_and_boundaries_set_by_hand_mean_the_same(theirs, pools):
    config = config_of(0, optimizer={"type": "SGD", "params": {"lr": 0.1}}, gradient_clipping=0)

    def script(deepspeed):
        engine, ids = start(deepspeed, config), torch.arange(27).view(3, 9)
        for calls in (1, 3, 2):
            for call in range(calls):
                engine.set_gradient_accumulation_boundary(call == calls - 1)
                # DeepSpeed ignores scale_wrt_gas for a loss that is the model's own output.
                loss = engine(ids + engine.global_rank) * 1
                given = engine.backward(loss, scale_wrt_gas=call != 1)
            engine.step()
        return loss.detach(), given.detach(), engine.global_steps, engine.global_samples

    assert_close(pools(2).run(lambda: script(ours())), theirs.run(lambda: script(real())), **CLOSE)


def test_a_tied_pipeline_gives_the_same_losses_at_every_stage(theirs, pools):
    expected = theirs.run(lambda: pipeline(real(), 0, 2, 20, partition_method="uniform"))[0]
    for ranks, stage, options in (
        (2, 0, {}),
        (4, 2, {"partition_method": "uniform"}),
        (4, 3, {"partition_method": "type:linear", "activation_checkpoint_interval": 1}),
    ):
        found = pools(ranks).run(lambda s=stage, o=options: pipeline(ours(), s, 2, 20, **o))
        assert_close(found[-1], expected, **CLOSE)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("stage", range(4))
def test_their_checkpoints_resume_on_three_ranks(theirs, pools, tmp_path, stage, bf16):
    config = config_of(stage, bf16={"enabled": bf16}, **scheduled(1))
    config["zero_optimization"]["round_robin_gradients"] = stage == 2
    state = {"epoch": 4, "best": torch.ones(2), "args": argparse.Namespace(lr=1)}

    def first():
        train(engine := start(real(), config), 5)
        engine.save_checkpoint(tmp_path / "theirs", client_state=state)
        return train(engine, 6)

    def second(folder):
        engine = start(ours(), config, seed=1)
        client_state = engine.load_checkpoint(tmp_path, folder)[1]
        assert (client_state["epoch"], engine.global_steps) == (4, 5)
        assert "args" not in client_state and client_state["best"].tolist() == [1, 1]
        return train(engine, 6)

    expected = theirs.run(first)[0]
    found = pools(3).run(lambda: second("theirs/global_step5"))[0]
    assert_close(found, expected, rtol=0, atol=0.03 if bf16 else 1e-4)
    with pytest.warns(UserWarning, match="left out: args"):
        command = ["convert", str(tmp_path / "theirs"), str(tmp_path / "converted")]
        result = CliRunner().invoke(app, command)
        if not stage:
            assert "does not name the parameters" in result.output
            result = CliRunner().invoke(app, [*command, "--weights-only"])
    assert result.exit_code == 0, result.output
    if stage:
        assert_close(pools(3).run(lambda: second("converted"))[0], found, rtol=0, atol=0)
    out = tmp_path / "model.safetensors"
    assert CliRunner().invoke(app, ["export", command[-1], str(out)]).exit_code == 0

    Language().load_state_dict(load_file(out))
    if stage:
        next((tmp_path / "theirs").glob("*/*rank_1_*optim_states.pt")).unlink()
        assert "files are missing" in CliRunner().invoke(app, command).output


def test_stage_zero_weights_are_not_named_by_a_guess(theirs, tmp_path):
    def save():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        optimizer = torch.optim.AdamW([*model[1].parameters(), *model[0].parameters()])
        config = {"train_batch_size": 2, "bf16": {"enabled": True}}
        engine = real().initialize(model=model, optimizer=optimizer, config=config)[0]
        engine.save_checkpoint(tmp_path, "tag", {"seen": collections.defaultdict(int, a=1)})
        return model[0].bias.detach()

    expected, imported = theirs.run(save)[0], Imported(tmp_path / "tag", None, True)
    assert_close(imported.read("model/0.bias"), expected)
    assert imported.manifest["extra"]["seen"] == {"a": 1}


class Trap:
    def __init__(self, call, path):
        self.call, self.path = call, path

    def __reduce__(self):
        return self.call, (str(self.path),)


@pytest.mark.parametrize("call", [os.mkdir, pathlib.Path, json.loads])
def test_no_pickled_code_runs(tmp_path, call):
    model = {"module": {"w": torch.ones(2)}, "buffer_names": [], "optimizer": None}
    model |= {"lr_scheduler": None, "global_steps": 1, "dp_world_size": 1}
    model["trap"] = Trap(call, tmp_path / "ran")
    torch.save(model, tmp_path / "mp_rank_00_model_states.pt")
    if call is os.mkdir:
        with pytest.raises(CheckpointError, match="without running its code"):
            Imported(tmp_path, None, False)
    else:
        with pytest.warns(UserWarning, match="left out: trap"):
            assert Imported(tmp_path, None, False).read("model/w").tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


def test_the_loss_scale_follows_theirs(theirs):
    overflows = [True] * 4 + [False, True, True] + [False] * 3 + [True] * 9

    def script(consecutive):
        scaler = real().runtime.fp16.loss_scaler.DynamicLossScaler(
            64, 100, 2, 3, consecutive, False
        )
        return [scaler.update_scale(each) or scaler.cur_scale for each in overflows]

    for consecutive in (False, True):
        rule = shoal.LossScaling(initial=64, hysteresis=3, minimum=2, consecutive=consecutive)
        scale = LossScale(rule)
        found = [scale.update(each) or scale.value for each in overflows]
        assert found == theirs.run(lambda c=consecutive: script(c))[0]
