"""Checkpoints that released versions wrote must load for ever. Never write these again."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.checkpoint import folder
from shoal.errors import CheckpointError
from tests.reference import config_of

RELEASED = Path(__file__).parent / "released"
EXTRA = [(1, b"x"), {2}, {3: torch.half}, Counter("a"), -np.inf, np.arange(2), torch.tensor(0.5)]


def run(steps, resume_from=None, save_to=None):
    """Version 1 is `run(3, save_to=...)` on 2 ranks."""
    model = nn.Sequential(nn.Linear(5, 9), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9))
    model[3].weight = model[1].weight
    model[0].requires_grad_(False)
    model.register_buffer("count", torch.tensor(0 if resume_from else 7))
    for index, each in enumerate(model.parameters()):
        each.data = (torch.arange(each.numel()) + index).sin().view(each.shape) * (not resume_from)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    engine = shoal.Engine(model, optimizer, config_of(zero=3), scheduler)
    if resume_from:
        assert repr(engine.load(resume_from)) == repr(EXTRA) and engine.steps == 3
    for rows in engine.loader(torch.arange(50.0).cos().view(10, 5), 4, epochs=9):
        engine.train_step(rows, lambda model, rows: model(rows).square().mean())
        if engine.steps == steps:
            break
    if save_to:
        engine.save(save_to, EXTRA).result()
    weights = engine.full_state_dict()
    engine.close()
    return weights


@pytest.mark.parametrize("version", range(1, folder.VERSION + 1))
def test_a_released_format_resumes(pools, version):
    pools(3).run(lambda: assert_close(run(6, RELEASED / f"version-{version}"), run(6)))


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    later = {"format": folder.FORMAT, "version": folder.VERSION + 1}
    (tmp_path / "manifest.json").write_bytes(folder.seal(later))
    with pytest.raises(CheckpointError, match="upgrade Shoal"):
        folder.read_manifest(tmp_path)
