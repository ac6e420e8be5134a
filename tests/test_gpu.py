"""The main comparison on all the GPUs of this host."""

import pytest
import torch

import shoal
from shoal.losses import causal_lm
from tests.reference import Twins, adamw, config_of, gpt, sgd, tokens

pytestmark = pytest.mark.gpu


def on_device(model, ids):
    return causal_lm(model, ids.to(model.norm.weight.device))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_stage_equals_one_process(precision):
    def body():
        scale = 1024 if precision == "fp16" else None
        for zero in range(4):
            for optimizer in (sgd, adamw):
                options = {"precision": precision, "loss_scale": scale, "clip_norm": 0.5}
                config = config_of(zero=zero, device="cuda", micro_batches=2, **options)
                twins = Twins(config, gpt, optimizer).train(3, lambda s: tokens(s, 17), on_device)
                assert twins.model.norm.weight.is_cuda
                twins.engine.close()

    shoal.launch(body, torch.cuda.device_count())
