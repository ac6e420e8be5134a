"""`initialize`, and the command-line options that go with it."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shoal.deepspeed import checkpointing
from shoal.deepspeed.comm import get_local_rank, init_distributed
from shoal.deepspeed.config import Settings, Source
from shoal.deepspeed.engine import DeepSpeedEngine
from shoal.deepspeed.factories import make_optimizer, make_scheduler
from shoal.deepspeed.pipe import PipelineEngine, PipelineModule
from shoal.errors import ConfigError


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Source | None = None,
    mesh_param: Any = None,
    config_params: Source | None = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """The engine, the optimizer, a loader of `training_data`, and the scheduler."""
    sources = [e for e in (config or config_params, getattr(args, "deepspeed_config", None)) if e]
    if not isinstance(model, nn.Module) or not sources or sources[0] != sources[-1]:
        raise ConfigError("initialize needs a model, and one of config and args.deepspeed_config.")
    if any(type(each).__module__.startswith("deepspeed.") for each in model.modules()):
        raise ConfigError(
            "The model has DeepSpeed's own modules; import them from shoal.deepspeed."
        )
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        raise ConfigError(
            "DeepSpeed itself has sharded this model. Remove HfDeepSpeedConfig, and build the "
            "model under shoal.deepspeed.zero.Init()."
        )
    if mesh_param is not None:
        raise ConfigError("Shoal lacks mesh_param, which is for Ulysses sequence parallelism.")
    checkpointing.refuse_model_parallel(mpu)
    settings, is_pipeline = Settings(sources[0]), isinstance(model, PipelineModule)
    layout = settings.config(**model.layout() if isinstance(model, PipelineModule) else {})
    init_distributed()
    if hasattr(args, "local_rank"):
        args.local_rank = get_local_rank()
    if not checkpointing.is_configured():
        checkpointing.configure(None, settings.given)

    parameters = model.parameters() if model_parameters is None else model_parameters
    if optimizer is None:
        optimizer = make_optimizer(settings, parameters)
    elif not isinstance(optimizer, Optimizer) and callable(optimizer):
        optimizer = optimizer(parameters)
    if lr_scheduler is None and optimizer is not None:
        lr_scheduler = make_scheduler(settings, optimizer)
    elif callable(lr_scheduler) and not hasattr(lr_scheduler, "optimizer"):
        lr_scheduler = lr_scheduler(optimizer)

    kind = PipelineEngine if is_pipeline else DeepSpeedEngine
    engine = kind(model, optimizer, lr_scheduler, settings, layout, collate_fn)
    if training_data is not None:
        engine.take_training_data(training_data)
    if dist.get_rank() == 0:
        settings.list_hints()
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed JSON file")
    return parser
