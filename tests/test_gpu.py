"""The main comparison on all the GPUs of this host."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import shoal
from shoal.losses import causal_lm
from tests.reference import FP32, Twins, adamw, config_of, gpt, sgd, tokens
from tests.zero.test_fill import on_meta

# On the CPU too, so that the tests themselves are known to work where there is no GPU.
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on_every_device(body, device):
    shoal.launch(body, torch.cuda.device_count() if device == "cuda" else 2)


def on_device(model, ids):
    return causal_lm(model, ids.to(model.norm.weight.device))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_stage_equals_one_process(precision, device):
    def body():
        scale = 1024 if precision == "fp16" else None
        for zero in range(4):
            for optimizer in (sgd, adamw):
                options = {"precision": precision, "loss_scale": scale, "clip_norm": 0.5}
                config = config_of(zero=zero, device=device, micro_batches=2, **options)
                twins = Twins(config, gpt, optimizer).train(3, lambda s: tokens(s, 17), on_device)
                assert twins.model.norm.weight.device.type == device
                twins.engine.close()

    on_every_device(body, device)


def test_a_meta_model_resumes_evaluates_and_exports(device, tmp_path):
    def adafactor(model):
        return torch.optim.Adafactor(model.parameters())

    def body():
        config = config_of(zero=3, device=device)
        twins = Twins(config, gpt, adafactor).train(2, tokens, on_device)
        twins.engine.save(tmp_path).result()
        twins.model = on_meta(gpt)
        twins.optimizers = [adafactor(twins.model)]
        twins.engine = shoal.Engine(twins.model, twins.optimizers, config)
        twins.engine.load(tmp_path)
        twins.train(2, tokens, on_device)
        expected = pytest.approx(on_device(twins.plain, tokens(9))[0].item(), rel=1e-3)
        assert twins.engine.evaluate([tokens(9)], causal_lm) == expected
        with twins.engine.gathered() as model:
            assert on_device(model, tokens(9))[0].item() == expected
        twins.engine.export(tmp_path / "gpt.safetensors")
        assert_close(load_file(tmp_path / "gpt.safetensors"), twins.plain.state_dict(), **FP32)

    on_every_device(body, device)
