"""`Config.auto`: the plan for the job that is running."""

import os
import warnings
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal.comm.world import choose_device, join_world
from shoal.config import Config
from shoal.data.batches import count_rows
from shoal.errors import ConfigError
from shoal.planner.rates import measure_hardware
from shoal.planner.search import plan
from shoal.planner.trace import NeedsValues

_WORTH_A_SPLIT = 0.9  # of the step time: a smaller gain is within the forecast's error


def choose_config(model: nn.Module, sample: Any, loss_fn: Any, **fixed: Any) -> Config:
    """Rank 0 plans, so that all ranks get the same answer."""
    probe = Config(device=fixed.get("device", "auto"), timeout=fixed.get("timeout", Config.timeout))
    join_world(device := choose_device(probe.device), probe.timeout)
    choice: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            choice = [replace(_best(model, sample, loss_fn, device, fixed), device=probe.device)]
        except Exception as error:  # the others are waiting
            choice = [str(error)]
    dist.broadcast_object_list(choice)
    if isinstance(choice[0], str):
        raise ConfigError(choice[0])
    return choice[0]


def _best(
    model: nn.Module, sample: Any, loss_fn: Any, device: torch.device, fixed: dict[str, Any]
) -> Config:
    ranks, hardware = dist.get_world_size(), measure_hardware(device)
    if hardware.on_cpu:  # the planner sees CPU hosts as one, so they are added up
        hosts = max(ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), 1)
        cores = hardware.devices_per_host * hosts
        hardware = replace(hardware, memory=hardware.memory * hosts, devices_per_host=cores)
    options = {name: fixed[name] for name in fixed.keys() - {"device"}}
    if any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules()):
        options.setdefault("micro_batches", 1)  # more would change the statistics
    job: dict[str, Any] = {"ranks": ranks, "batch": count_rows(sample), "device": hardware}
    try:
        found = plan(model, sample=sample, loss_fn=loss_fn, **job, **options)
    except NeedsValues as error:
        warnings.warn(f"Config.auto takes zero=3 without a forecast. {error}", stacklevel=4)
        return replace(Config(zero=3), **options)
    # Only a step shows whether a model can be cut, and a pipeline refuses hand-written loops.
    uncut = [each for each in found.layouts if each.fits and each.config.pipeline == 1]
    best = uncut[0] if uncut else found.best
    whole = next((each for each in uncut if each.config.tensor == 1), best)
    return (best if best.step_seconds < _WORTH_A_SPLIT * whole.step_seconds else whole).config
