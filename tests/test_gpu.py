"""The main comparisons on the GPUs of this host. Ranks share them if there are too few."""

import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import shoal
from shoal.comm.transport import Alone
from shoal.demo.model import GPT
from shoal.losses import causal_lm
from tests.pool import Pool
from tests.reference import FP32, Twins, adamw, config_of, gathered_units, gpt, sgd, tokens
from tests.tensor.test_tensor import GPT_PLAN
from tests.zero.test_offload import offloading

# On the CPU too, so that the tests themselves are known to work where there is no GPU.
pytestmark = [
    pytest.mark.parametrize(
        "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module"
    ),
    pytest.mark.timeout(300),
]


@pytest.fixture(scope="module")
def run(device, pools):
    """`run(ranks, body)`. Inductor's first compilation takes longer than other tests may."""
    own = {ranks: Pool(ranks, deadline=240) for ranks in (1, 2)}

    def on_device(body):
        with mock.patch.dict(os.environ):
            if device == "cuda":
                os.environ["LOCAL_RANK"] = str(
                    int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
                )
            body()

    yield lambda ranks, body: (own[ranks] if device == "cuda" else pools(ranks)).run(
        lambda: on_device(body)
    )
    for pool in own.values():
        pool.stop()


def loss_fn(model, ids):
    return causal_lm(model, ids.to(model.norm.weight.device))


def batches(step):
    return tokens(step, 16)


def wide_gpt():
    """Large enough for the kernels that defer gradients, and for offloaded activations."""
    return GPT(vocabulary=301, context=8, width=256, depth=4, heads=4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_stage_equals_one_process(run, ranks, precision, device):
    def body():
        options = {"precision": precision, "loss_scale": 1024 if precision == "fp16" else None}
        for zero in range(4):
            for optimizer in (sgd, adamw):
                config = config_of(
                    zero=zero, device=device, micro_batches=2, clip_norm=0.5, **options
                )
                with mock.patch.object(
                    Alone, "shares_memory", False
                ):  # one rank gathers and frees too
                    twins = Twins(config, gpt, optimizer).train(3, lambda s: tokens(s, 17), loss_fn)
                assert twins.model.norm.weight.device.type == device
                assert not gathered_units(twins.engine)
                twins.engine.close()

    run(ranks, body)


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": 2},
        {"pipeline": 2, "schedule": "1f1b"},
        {"tensor": 2, "tensor_plan": GPT_PLAN, "sequence_parallel": True},
        {"tensor": 2, "tensor_plan": GPT_PLAN, "recompute": True, "partition_activations": True},
        {"recompute": "selective", "zero": 3},
        {"offload_activations": True},
    ],
    ids="-".join,
)
def test_other_layouts_equal_one_process(run, options, device):
    def body():
        with mock.patch("shoal.activations.offload._SMALLEST", 0):
            Twins(config_of(device=device, micro_batches=2, **options), wide_gpt).train(
                3, batches, loss_fn
            )

    run(2, body)


@pytest.mark.parametrize("offload", ["optimizer", "all"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_offloading_equals_one_process_and_resumes(run, offload, on_disk, device, tmp_path):
    options = {"offload": offload, "offload_dir": tmp_path if on_disk else None, "zero": 3}
    config = config_of(device=device, precision="bf16", micro_batches=2, clip_norm=0.5, **options)

    def body():
        with offloading():
            twins = Twins(config, gpt, adamw).train(2, batches, loss_fn)
            twins.engine.save(tmp_path / "saved")
            twins.engine.load(tmp_path / "saved")
            twins.train(2, batches, loss_fn).engine.close()

    run(1, body)


def test_a_meta_model_resumes_evaluates_and_exports(run, device, tmp_path):
    def adafactor(model):
        return torch.optim.Adafactor(model.parameters())

    def body():
        config = config_of(zero=3, device=device)
        twins = Twins(config, gpt, adafactor).train(2, tokens, loss_fn)
        twins.engine.save(tmp_path).result()
        twins.restart(config, tmp_path, gpt, adafactor)
        twins.train(2, tokens, loss_fn)
        expected = pytest.approx(loss_fn(twins.plain, tokens(9))[0].item(), rel=1e-3)
        assert twins.engine.evaluate([tokens(9)], causal_lm) == expected
        with twins.engine.gathered() as model:
            assert loss_fn(model, tokens(9))[0].item() == expected
        twins.engine.export(tmp_path / "gpt.safetensors")
        assert_close(load_file(tmp_path / "gpt.safetensors"), twins.plain.state_dict(), **FP32)

    run(2, body)


@pytest.mark.parametrize("zero", [1, 3])
def test_inductor_with_the_fused_head_and_cuda_graphs(run, zero, device, exhaustive):
    if device == "cpu" and not exhaustive:
        pytest.skip("compiling C++ takes a minute")

    def body():
        pieces = {"_CPU_ROWS": 48, "_DEVICE_ROWS": 48, "_FEWEST_LOGITS": 0}
        with (
            mock.patch.multiple("shoal.kernels.head", **pieces),
            mock.patch.object(Alone, "shares_memory", False),
        ):
            config = config_of(device=device, compile=True, zero=zero, micro_batches=2)
            Twins(config, gpt, adamw).train(5, lambda step: tokens(step, 24), loss_fn)

    run(1, body)


@pytest.mark.parametrize("bare_mean", [False, True])
def test_a_step_never_empties_the_devices_queue(run, device, bare_mean):
    if device == "cpu":
        pytest.skip("it has no queue")

    def body():
        model, batch = gpt(), batches(0).cuda()
        engine = shoal.Engine(
            model, adamw(model), config_of(device=device, precision="bf16", clip_norm=1.0)
        )
        loss = (lambda *arguments: causal_lm(*arguments)[0]) if bare_mean else causal_lm
        first = engine.train_step(batch, loss)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = engine.train_step(batch, loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert second.loss < first.loss

    run(1, body)
