"""The ordering that GPUs rely on, on the CPU: exchanges finish as late as they are allowed to."""

from collections import deque
from unittest import mock

import pytest
import torch

from shoal.comm.lane import Lane
from shoal.comm.transport import Transport
from shoal.losses import causal_lm
from tests.reference import Twins, adamw, config_of, gathered_units, gpt, sgd, tokens


class LateLane(Lane):
    overlaps = True

    def __init__(self):
        self.jobs, self.most = deque(), 0

    def run(self, job):
        self.jobs.append(job)
        self.most = max(self.most, len(self.jobs))

        def wait():
            while job in self.jobs:
                with torch.no_grad():
                    self.jobs.popleft()()

        return wait


def poisoned(self, numel, dtype):
    """Whoever reads a buffer before its exchange has run, reads NaN."""
    return torch.full((numel,), torch.nan, dtype=dtype)


@pytest.mark.parametrize("units", [1, 500, None, 10**9])
@pytest.mark.parametrize(("zero", "replicas"), [(0, 1), (1, 1), (2, 1), (3, 1), (3, 2)])
def test_late_exchanges_equal_one_process(pools, zero, replicas, units):
    options = {"zero": zero, "replicas": replicas, "units": units}
    config = config_of(transport="collective", micro_batches=2, **options)

    def body():
        lane = LateLane()
        with (
            mock.patch("shoal.comm.lane.lane_for", return_value=lane),
            mock.patch.object(Transport, "empty", poisoned),
        ):
            twins = Twins(config, gpt, sgd)
            for _ in range(3):
                twins.train(1, lambda step: tokens(step, 8), causal_lm)
                twins.engine.evaluate(
                    [tokens(0)], lambda model, ids: model.blocks[1].up.weight.sum()
                )
                assert not lane.jobs and not gathered_units(twins.engine)
        assert lane.most >= (2 if units == 1 else 1)

    pools(2 * replicas).run(body)


def test_an_update_that_is_queued_before_the_norm_is_known_still_clips_and_skips(pools):
    def body():
        def scheduler(optimizer):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        with mock.patch("shoal.comm.lane.lane_for", return_value=LateLane()):
            twins = Twins(config_of(transport="collective", clip_norm=0.1), gpt, adamw, scheduler)
        for bad in (torch.inf, torch.nan):
            twins.train(2, lambda step: tokens(step, 8), causal_lm)
            before = twins.engine.full_state_dict()
            spoilt = lambda model, ids: causal_lm(model, ids)[0] * bad  # noqa: B023, E731
            assert twins.engine.train_step(tokens(0), spoilt).skipped
            torch.testing.assert_close(twins.engine.full_state_dict(), before, rtol=0, atol=0)
        twins.check()

    pools(2).run(body)
