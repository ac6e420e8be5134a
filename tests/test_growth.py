"""Calls are counted, since times differ from run to run."""

import cProfile
import pstats
from unittest import mock

import pytest
import torch
from torch import nn

import shoal
from shoal.comm.transport import Transport
from tests.reference import config_of


def calls_in(work):
    profile = cProfile.Profile()
    return profile.runcall(work), pstats.Stats(profile).total_calls


@pytest.mark.parametrize("units", [1, 10**9], ids=["a unit for each", "one unit"])
def test_ten_times_the_tensors_take_at_most_ten_times_the_calls(pools, tmp_path, units):
    def costs(layers):
        model, folder = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), tmp_path / "saved"
        optimizer = torch.optim.AdamW(model.parameters())
        config = config_of(zero=3, transport="collective", units=units)
        engine, set_up = calls_in(lambda: shoal.Engine(model, optimizer, config))
        with engine:
            later = (
                lambda: engine.train_step(torch.ones(2, 2), lambda model, x: model(x).mean()),
                lambda: engine.save(folder, keep=1).result(),
                lambda: engine.load(folder),
            )
            return [set_up, *(calls_in(work)[1] for work in later)]

    def body():
        _, few, many = costs(2), costs(15), costs(150)  # the first also fills caches
        assert all(small < large <= 10 * small for small, large in zip(few, many, strict=True))

    pools(2).run(body)


def test_small_tensors_share_their_broadcasts_in_set_up(pools):
    def broadcasts(layers):
        model, send = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), Transport.broadcast
        with mock.patch.object(Transport, "broadcast", autospec=True, side_effect=send) as counted:
            shoal.Engine(model, None).close()
        return counted.call_count

    def body():
        assert 0 < broadcasts(50) <= broadcasts(2)

    pools(2).run(body)
