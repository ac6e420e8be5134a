"""Offloaded training against one plain process, with transfers that end as late as they may."""

import gc
import os
import stat
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import shoal
from shoal.comm.arena import Arena
from shoal.errors import ConfigError
from shoal.losses import causal_lm
from tests.comm.test_lane import LateLane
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
from tests.tensor.test_tensor import GPT_PLAN, by_shape, muon
from tests.zero.test_fill import on_meta
from tests.zero.test_optimizers import OPTIMIZERS

MODES = [
    (offload, zero, on_disk)
    for offload, zero in [*(("optimizer", zero) for zero in range(4)), ("all", 3)]
    for on_disk in (False, True)
]


def offloading(late=False, parcel=300):
    """Even tiny tensors go. A late buffer is NaN until its transfer, and again once it is freed."""
    stack, real_like, real_empty = ExitStack(), torch.empty_like, Arena.empty

    def poisoned(tensor):
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    patches = [
        mock.patch("shoal.zero.store.SMALLEST", 16),
        mock.patch("shoal.zero.offload._PARCEL", parcel),
    ]
    if late:
        patches += [
            mock.patch("shoal.comm.lane.lane_for", side_effect=lambda _: LateLane()),
            mock.patch("shoal.comm.lane.ThreadLane", LateLane),
            mock.patch("torch.empty_like", lambda *a, **k: poisoned(real_like(*a, **k))),
            mock.patch.object(Arena, "empty", lambda *a: poisoned(real_empty(*a))),
        ]
    for patch in patches:
        stack.enter_context(patch)
    return stack


@pytest.mark.one_in(3)
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("offload", "zero", "on_disk"), MODES)
def test_uneven_accumulation_and_clipping_equal_one_process(
    pools, tmp_path, offload, zero, on_disk, late
):
    options = {"offload": offload, "zero": zero, "offload_dir": tmp_path if on_disk else None}
    options["transport"] = "collective" if late else "auto"

    def body():
        for precision, optimizer, clip_norm, parcel in (
            ("fp32", sgd, None, 1),
            ("bf16", adamw, 0.1, 2000),
        ):
            with offloading(late, parcel):
                twins = Twins(
                    config_of(precision=precision, clip_norm=clip_norm, **options), gpt, optimizer
                )
                for step, count in enumerate((1, 3, 2)):
                    batches = [tokens(10 * step + each, 8) for each in range(count)]
                    for batch in batches:
                        twins.engine.backward(*causal_lm(twins.model, twins.share(batch)))
                    twins.follow(twins.engine.step(), causal_lm(twins.plain, torch.cat(batches))[0])
                twins.check()
                store = twins.engine._custody.weights.store
                state = tree_leaves(list(twins.optimizers[0].state.values()))
                assert all(store.holds(each) for each in state if each.nbytes >= 16)

    pools(2).run(body)


def trained(config, make_optimizer, steps=3):
    torch.manual_seed(0)
    model = on_meta(gpt)
    with shoal.Engine(model, make_optimizer(model), config) as engine:
        for step in range(steps):
            engine.train_step(tokens(step + engine.data_rank), causal_lm)
        return engine.full_state_dict()


class Counting(torch.optim.Optimizer):
    """Keeps counts in its groups and on itself, and rebinds its state, as some optimizers do."""

    def __init__(self, model):
        groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (1, 2)]
        super().__init__(groups, {"lr": 0.1})
        self.calls = torch.zeros(())

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            if used := [each for each in group["params"] if each.grad is not None]:
                group["count"] = group.get("count", 0) + 1
            for parameter in group["params"] if self.calls == 3 else ():
                if parameter.stride(-1):  # not another rank's
                    parameter.data.mul_(0.9)  # with a gradient or without
            for parameter in used:
                state = self.state[parameter]
                state["sums"] = [state.get("sums", [0])[0] + parameter.grad]
                parameter -= group["lr"] * state["sums"][0] / group["count"] / self.calls


@pytest.mark.parametrize("optimizer", ["adamw", "counting", "muon", *OPTIMIZERS])
def test_any_optimizers_update_is_the_same_bit_for_bit(pools, tmp_path, optimizer):
    make = (OPTIMIZERS | {"adamw": adamw, "counting": Counting, "muon": muon})[optimizer]

    def body():
        options = {"zero": 3, "precision": "bf16", "transport": "collective", "micro_batches": 2}
        with offloading():
            found = trained(config_of(offload="all", offload_dir=tmp_path, **options), make)
        assert_close(found, trained(config_of(**options), make), rtol=0, atol=0)

    pools(2).run(body)


def test_an_update_that_is_cut_short_needs_a_load(pools, tmp_path):
    def body():
        with offloading():
            config = config_of(zero=3, offload="all", offload_dir=tmp_path)
            twins = Twins(config, gpt, adamw).train(1, tokens, causal_lm)
            twins.engine.save(tmp_path / "saved")
            with (
                mock.patch.object(
                    twins.optimizers[0], "step", side_effect=[None, KeyboardInterrupt]
                ),
                pytest.raises(KeyboardInterrupt),
            ):
                twins.engine.train_step(tokens(0), causal_lm)
            with pytest.raises(shoal.ShoalError, match="cut short"):
                twins.engine.save(tmp_path / "saved")
            twins.engine.load(tmp_path / "saved")
            twins.train(2, tokens, causal_lm)

    pools(1).run(body)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("offload", ["optimizer", "all"])
@pytest.mark.parametrize(
    "layout",
    [
        {"pipeline": 2, "schedule": "1f1b"},
        {"pipeline": 2},
        {"tensor": 2, "tensor_plan": GPT_PLAN},
        {"replicas": 2},
    ],
    ids=lambda each: "-".join(each),
)
def test_with_other_layouts_and_through_a_checkpoint(pools, tmp_path, offload, layout):
    def body():
        options = {"zero": 3, "transport": "collective", "micro_batches": 2, "clip_norm": 0.1}
        config = config_of(offload=offload, offload_dir=tmp_path, **options, **layout)
        with offloading():
            twins = Twins(config, gpt, by_shape).train(2, tokens, causal_lm)
            for config in (config_of(**options), config):  # noqa: B020
                twins.engine.save(tmp_path / "saved")
                twins.engine.close()
                twins.restart(config, tmp_path / "saved", gpt, by_shape)
                twins.train(1, tokens, causal_lm)

    pools(4).run(body)


def test_edits_of_weights_and_gradients_unfreezing_and_a_skipped_step(pools, tmp_path):
    def make():
        model = mlp(40)
        model[0].bfloat16().requires_grad_(False)
        return model

    def body():
        config = config_of(zero=3, offload="all", offload_dir=tmp_path, precision="bf16")
        with offloading(late=True):
            twins = Twins(config, make, adamw)
            twins.plain.float()
            twins.train(1, lambda step: regression(step, 8))
            inputs, targets = regression(0, 8)
            assert twins.engine.train_step((inputs, targets * torch.inf), squared_error).skipped
            for model in (twins.model, twins.plain):
                model[0].requires_grad_(True)
                model[3].weight.data.mul_(0.5)
            twins.engine.backward(squared_error(twins.model, (inputs, targets)))
            (loss := squared_error(twins.plain, (inputs, targets))).backward()
            for model in (twins.model, twins.plain):
                model[3].weight.grad.mul_(3)
            twins.follow(twins.engine.step(), loss, backward=False)
            twins.train(1, lambda step: regression(step, 8))

    pools(2).run(body)


def open_files(folder):
    links = (each for each in Path("/proc/self/fd").iterdir() if each.exists())
    return [each for each in links if os.readlink(each).startswith(str(folder))]


def test_the_files_are_private_nameless_and_need_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = tmp_path / "new" / "offload"

    def body():
        twins = Twins(config_of(zero=3, offload="all", offload_dir=folder), lambda: mlp(300), adamw)
        twins.train()
        [file] = open_files(folder)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.stat().st_size > 16 * 300**2
        assert not list(folder.iterdir())
        assert "torch.utils.cpp_extension" not in sys.modules
        twins.engine.close()
        gc.collect()
        assert not open_files(folder)

    shoal.launch(body, 1)


def test_too_little_room_is_an_error_at_set_up(pools, tmp_path):
    def body():
        (tmp_path / "file").touch()
        with pytest.raises(shoal.ShoalError, match="Cannot keep offloaded state in"):
            Twins(config_of(offload="optimizer", offload_dir=tmp_path / "file"))
        free = mock.Mock(free=10 if dist.get_rank() else 10**9)
        with (
            mock.patch("shutil.disk_usage", return_value=free),
            pytest.raises(shoal.ShoalError, match="Choose another offload_dir"),
        ):
            Twins(config_of(offload="optimizer", offload_dir=tmp_path))
        with torch.device("meta"):
            huge = nn.Linear(1 << 20, 1 << 20)
        with pytest.raises(ConfigError, match=r"Offloading needs 16384\.0 GiB of memory"):
            shoal.Engine(huge, adamw(huge), config_of(zero=3, offload="all"))
        Twins(config_of(offload="optimizer")).train()

    pools(2).run(body)
