import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.reference import Twins, regression, share_of


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(5)
        self.first, self.router = nn.Linear(5, 5), nn.Linear(5, 3)
        self.gain = nn.Parameter(torch.tensor(257.0))
        self.register_buffer("base", torch.tensor([257.0]))

    def forward(self, inputs):
        hidden = self.first(self.norm(inputs))
        self.saw = hidden.dtype
        with torch.autocast("cpu", enabled=False):
            return self.router(hidden.float()) * (self.gain / self.base)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_buffers_norms_and_marked_parameters_stay_fp32(some_layout, precision, dtype):
    def body(config):
        twins = Twins(config, Mixed)
        assert twins.model.gain.item() == 257
        twins.train(2)
        inputs, targets = regression(9, 6)
        twins.engine.backward(F.mse_loss(twins.model(share_of(inputs)), share_of(targets)))
        twins.follow(twins.engine.step(), F.mse_loss(twins.plain(inputs), targets))
        model = twins.model
        assert model.saw == model.first.weight.dtype == dtype
        assert model.gain.dtype == model.base.dtype == model.norm.weight.dtype == torch.float32
        assert model.base.item() == 257 and not torch.is_autocast_enabled("cpu")

    scale = 256 if precision == "fp16" else None
    some_layout.run(body, precision=precision, keep_fp32="gain", loss_scale=scale)


def test_a_kept_module_really_computes_in_fp32(some_layout):
    def body(config):
        twins, inputs = (
            Twins(config, lambda: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3))),
            torch.ones(5),
        )
        hidden = twins.model[0](inputs.bfloat16())
        assert torch.equal(twins.model(inputs), twins.plain[1](hidden.float()))

    some_layout.run(body, precision="bf16", keep_fp32="1")
