import json
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import shoal
from shoal.cli import app
from shoal.demo.model import GPT
from shoal.errors import ConfigError
from shoal.pipeline.schedules import SCHEDULES
from shoal.planner.division import in_flight, stretch
from shoal.planner.hardware import GPUS
from shoal.planner.report import to_paste
from shoal.planner.trace import FLOPS, SAVED, trace
from shoal.structure import describe
from tests.reference import Twins, adamw, gpt, mlp, regression, squared_error, tokens
from tests.test_transformers import build

PLAIN = {"pipeline": 1, "tensor": 1, "recompute": False, "offload": "none", "replicas": 1}


def llama_folder(folder, width, inner, depth, heads):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    config = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": heads}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"num_key_value_heads": 8}))
    return folder


def test_the_zero_papers_example():
    def model():
        return nn.Sequential(*(nn.Linear(10000, 10000, bias=False) for _ in range(75)))

    found = []
    for zero in range(4):
        job = {"ranks": 64, "batch": 128, "device": "h200", "precision": "bf16"}
        memory = shoal.plan(model, zero=zero, micro_batches=2, **job, **PLAIN).layouts[0].memory
        # The paper's gradients have 16 bits, and its stage 3 stores a 16-bit shard too.
        weights = memory.weights or 2 * 7.5e9 / 64
        found.append(round((weights + memory.gradients / 2 + memory.optimizer) / 1e9, 1))
    assert found == [120, 31.4, 16.6, 1.9]


def test_the_trace_counts_what_a_real_pass_does():
    from torch.utils.flop_counter import FlopCounterMode

    model, batch, saved = mlp(64), regression(0, rows=2), {}
    parts = trace(model, describe(model), batch, squared_error, "fp32", True, {}).parts
    totals = sum(part.counts.sum(0) for part in parts) * 2

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with (
        FlopCounterMode(display=False) as flops,
        torch.autograd.graph.saved_tensors_hooks(note, id),
    ):
        squared_error(model, batch)
    for parameter in model.parameters():
        saved.pop(parameter.data_ptr(), None)
    assert totals[FLOPS] == flops.get_total_flops()
    assert totals[SAVED] == sum(each.untyped_storage().nbytes() for each in saved.values())


def test_schedules_give_their_known_bubble_and_activations():
    homes, schedule = (0, 1, 2, 3), SCHEDULES["1f1b"]
    assert stretch(schedule, homes, 12, (1.0,) * 4) == pytest.approx(1 + 3 / 12)
    moments, ranks = in_flight(schedule, homes, 12)
    assert [moments[ranks == rank].max() for rank in homes] == [4, 3, 2, 1]


def test_the_state_is_what_an_engine_holds(pools):
    def make():
        return GPT(vocabulary=512, context=8, width=64, depth=4, heads=2)

    def body():
        config = shoal.Config(zero=2, precision="bf16", transport="collective", device="cpu")
        engine = shoal.Engine(model := make(), adamw(model), config)
        engine.train_step(tokens(0), shoal.losses.causal_lm)
        return engine.memory()

    real, job = pools(2).run(body)[0], {"ranks": 2, "batch": 14, "sequence": 8, "device": "h100"}
    memory = shoal.plan(make, zero=2, precision="bf16", **job, **PLAIN).best.memory
    for name in ("weights", "gradients", "optimizer"):
        assert getattr(memory, name) == pytest.approx(getattr(real, name), rel=0.01)


def test_a_large_model_from_the_command_line(tmp_path):
    folder = llama_folder(tmp_path, 8192, 28672, 80, 64)
    command = ["plan", str(folder), "--device=h100", "--batch=1024", "--sequence=4096"]
    layouts = json.loads(CliRunner().invoke(app, [*command, "--ranks=1024", "--json"]).output)
    assert all(each["config"].keys() == {f.name for f in fields(shoal.Config)} for each in layouts)
    fitting = [each for each in layouts if each["fits"]]
    assert layouts[: len(fitting)] == sorted(fitting, key=lambda each: each["step_seconds"])
    assert 0 < len(fitting) < len(layouts)
    assert all(each["peak_bytes_per_rank"] <= GPUS["h100"].memory for each in fitting)
    shoal.Config(**layouts[0]["config"])
    utilisation = 6 * 69.5e9 * 4096 / layouts[0]["step_seconds"] / 989e12
    assert 0.25 < utilisation < 0.6


def test_when_nothing_fits_it_says_what_would():
    def model():
        return GPT(vocabulary=256, context=8, width=4096, depth=8, heads=8)

    job = {"sequence": 8, "device": replace(GPUS["h100"], memory=8 << 30, host_memory=1 << 30)}
    found = shoal.plan(model, ranks=1, batch=64, **job)
    with pytest.raises(ConfigError, match=r"Nothing fits.* It would on 4 ranks"):
        _ = found.best
    assert "It would on" in str(found)
    assert not shoal.plan(model, ranks=2, batch=64, **job).layouts[0].fits
    assert "Config(zero=" in str(shoal.plan(model, ranks=4, batch=64, **job))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tests.reference:nothing"], "Cannot find the function"),
        (["tests.reference:gpt"], "length of a sequence"),
        (["tests.reference:mlp", "--device=h1000"], "none of cpu, h100"),
        (["tests.reference:mlp", "--precision=int4"], "one of 'fp32'"),
        (["tests.reference:mlp", "--ranks=0"], "ranks must be"),
        (["tests.reference:mlp", "--ranks=37"], "No layout suits"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = CliRunner().invoke(
        app, ["plan", "--ranks=2", "--batch=4", "--device=h100", *arguments]
    )
    assert result.exit_code == 2 and message in result.output


def test_auto_gives_every_rank_one_config_that_trains(pools):
    def body():
        model, state = gpt(), torch.get_rng_state()
        config = shoal.Config.auto(model, tokens(0), shoal.losses.causal_lm, clip_norm=1.0)
        assert torch.equal(torch.get_rng_state(), state) and config.clip_norm == 1
        Twins(config, gpt).train(data=tokens, loss_fn=shoal.losses.causal_lm)
        return config

    assert len(set(pools(2).run(body))) == 1


def test_running_out_of_memory_points_to_the_planner(pools):
    def body():
        engine = Twins(shoal.Config(device="cpu")).engine
        with pytest.raises(RuntimeError, match="shoal plan"):
            engine.train_step(regression(0), lambda *_: torch.empty(1 << 50))

    pools(2).run(body)


def test_the_doctors_figures_serve_the_planner(tmp_path):
    from shoal.doctor import describe

    (path := tmp_path / "machine.json").write_text(
        CliRunner().invoke(app, ["doctor", "--json"]).output
    )
    found = json.loads(path.read_text())
    assert len(found["transports"]) == 2 and min(found["transports"].values()) > 1e6
    assert torch.__version__ in describe(found) and str(Path.home()) not in path.read_text()
    fast = shoal.plan(gpt, ranks=2, batch=4096, sequence=8, device=path).best.step_seconds
    found["hardware"]["bandwidth"] /= 100
    path.write_text(json.dumps(found))
    assert (
        shoal.plan(gpt, ranks=2, batch=4096, sequence=8, device=path).best.step_seconds > fast * 2
    )


def test_one_rank_of_thousands_sets_up_and_steps():
    script = Path(__file__).parents[2] / "scripts/simulate_rank.py"
    command = [sys.executable, script, "tiny", "--ranks=4096"]
    assert "4096 ranks: set-up" in subprocess.check_output(command, text=True, timeout=100)


def test_planning_leaves_the_model_alone_and_tells_strides_apart():
    class Block(nn.Conv2d):
        cache = None

        def forward(self, pixels):
            self.cache = torch.ones(1) if self.cache is None else self.cache
            return super().forward(pixels) * self.cache

    blocks = [Block(3, 3, 3, stride, 1) for stride in (1, 1, 2, 2)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(12, 2))
    job = {"ranks": 2, "batch": 8, "sequence": 8, "device": "h100", "keep_fp32": nn.Linear}
    found = shoal.plan(model, **job)
    assert all("cache" not in vars(each) for each in blocks)
    assert eval(to_paste(found.best.config), vars(shoal)).keep_fp32 == ("Linear",)
    with pytest.raises(ConfigError, match="True and False only"):
        shoal.plan(model, recompute="selective", **job)


def test_experts_are_planned_in_fp32():
    assert shoal.plan(lambda: build("mixtral"), ranks=2, batch=4, sequence=8, device="h100").best


def test_auto_keeps_batch_norms_whole_and_serves_a_model_that_needs_values(pools):
    def masked(model, batch):
        return model(batch[0])[batch[1] > 0].mean()

    def body():
        model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        with mock.patch("shoal.planner.auto.plan", wraps=shoal.plan) as planned:
            assert shoal.Config.auto(model, regression(0, 64), squared_error).pipeline == 1
        assert planned.call_args.kwargs["micro_batches"] == 1
        with pytest.warns(UserWarning, match="without a forecast"):
            assert shoal.Config.auto(model, regression(0), masked) == shoal.Config(zero=3)

    pools(1).run(body)
