"""Trains a model twice, under Shoal and in plain PyTorch on the whole batch, and compares."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.data.batches import count_rows, take_rows
from shoal.demo.model import GPT
from shoal.geometry import even_bounds

FP32 = {"rtol": 2e-4, "atol": 2e-5}
SIXTEEN_BITS = {"rtol": 3e-2, "atol": 3e-3}


def config_of(**options):
    return shoal.Config(**({"units": 1, "timeout": 30, "device": "cpu"} | options))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw(model):
    # A large eps, or the sign of a gradient that is only rounding would decide an update.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)


def mlp(width=7):
    layers = [nn.Linear(5, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, width)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 3))


def gpt():
    return GPT(vocabulary=29, context=8, width=12, depth=3, heads=2)


def regression(step, rows=7):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(rows, 5, generator=generator), torch.randn(rows, 3, generator=generator)


def tokens(step, rows=7, vocabulary=29):
    return torch.randint(vocabulary, (rows, 9), generator=torch.Generator().manual_seed(step))


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


def share_of(batch, rank=None, size=None):
    rank = dist.get_rank() if rank is None else rank
    bounds = even_bounds(count_rows(batch), size or dist.get_world_size())
    return take_rows(batch, slice(bounds[rank], bounds[rank + 1]))


def mean_of(returned):
    return returned[0] if isinstance(returned, tuple) else returned


def listed(value):
    return value if isinstance(value, list) else [value]


class Twins:
    """`model` under `engine`, and `plain` under `plain_optimizers`, from the same weights."""

    def __init__(
        self, config, make_model=mlp, make_optimizer=sgd, make_scheduler=None, prepare=None
    ):
        torch.manual_seed(0)
        self.plain = make_model()
        self.model = copy.deepcopy(self.plain)
        if prepare:
            prepare(self.model)
        self.plain_optimizers = listed(make_optimizer(self.plain))
        self.optimizers = listed(make_optimizer(self.model))
        self.plain_scheduler = make_scheduler and make_scheduler(self.plain_optimizers[0])
        scheduler = make_scheduler and make_scheduler(self.optimizers[0])
        self.engine = shoal.Engine(self.model, self.optimizers, config, scheduler)
        self.tolerance = FP32 if config.precision == "fp32" else SIXTEEN_BITS

    def train(self, steps=3, data=regression, loss_fn=squared_error):
        for step in range(self.engine.steps, self.engine.steps + steps):
            result = self.engine.train_step(self.share(data(step)), loss_fn)
            self.follow(result, mean_of(loss_fn(self.plain, data(step))))
        self.check()
        return self

    def restart(self, config, folder, make_model, make_optimizer):
        """Go on from a checkpoint, with a new engine and a model from the meta device."""
        with torch.device("meta"):
            self.model = make_model()
        self.optimizers = listed(make_optimizer(self.model))
        self.engine = shoal.Engine(self.model, self.optimizers, config)
        self.engine.load(folder)

    def share(self, batch):
        return share_of(batch, self.engine.data_rank, self.engine.data_size)

    def follow(self, result, loss, backward=True):
        """Take the plain step for `loss`, and compare it with the engine's `result`."""
        if backward:
            loss.backward()
        limit = self.engine.config.clip_norm or torch.inf
        norm = nn.utils.clip_grad_norm_(self.plain.parameters(), limit)
        assert result.lr == self.plain_optimizers[0].param_groups[0]["lr"]
        for optimizer in self.plain_optimizers:
            optimizer.step()
        if self.plain_scheduler:
            self.plain_scheduler.step()
        self.plain.zero_grad()
        assert not result.skipped
        assert_close(result.loss, loss.detach().float(), **self.tolerance)
        assert_close(result.grad_norm, norm.float(), **self.tolerance)

    def check(self):
        weights = self.engine.full_state_dict()
        assert_close(weights, self.plain.state_dict(), check_dtype=False, **self.tolerance)
        assert_same_on_all_ranks(weights)
        plain = dict(self.plain.named_parameters())
        for slot, piece in self.engine._sharding.optimizers.pieces.items():
            if self.engine._sharding.optimizers.steps_on(slot):
                self._check_state(slot, piece, plain[slot.record.name])

    def _check_state(self, slot, piece, parameter):
        for ours, theirs in zip(self.optimizers, self.plain_optimizers, strict=True):
            state, expected = ours.state.get(piece, {}), theirs.state.get(parameter, {})
            assert state.keys() == expected.keys(), slot.record.name
            for key, value in expected.items():
                if torch.is_tensor(value) and value.shape != state[key].shape:
                    value = slot.part_of(value.as_strided((value.numel(),), (1,)))[slot.own]
                assert_close(
                    state[key], value, check_dtype=False, check_device=False, **self.tolerance
                )


def assert_same_on_all_ranks(value):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    assert_close(value, everyones[0], rtol=0, atol=0, equal_nan=True)


def gathered_units(engine):
    units = engine._custody.weights.units
    return [unit for unit in units if unit.comes_and_goes and unit.weights is not None]
