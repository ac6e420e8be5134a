"""`deepspeed.checkpointing`: torch's activation checkpoint, with DeepSpeed's one-time set-up."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.utils.checkpoint

from shoal.deepspeed.config import Settings, Source
from shoal.errors import ConfigError

_options: dict[str, bool] = {}  # for the process, since `checkpoint` is given no engine


def refuse_model_parallel(mpu: Any) -> None:
    if mpu is not None and mpu.get_model_parallel_world_size() > 1:
        raise ConfigError("Shoal splits layers itself; set tensor_parallel.autotp_size, not mpu.")


def configure(
    mpu_: Any,
    deepspeed_config: Source | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Activations are partitioned over an `mpu`'s ranks, so with none there is nothing to do."""
    refuse_model_parallel(mpu_)
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        settings = Settings(deepspeed_config)
        checkpoint_in_cpu = settings.get("activation_checkpointing.cpu_checkpointing")
    _options["on_host"] = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return bool(_options)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    on_host = _options.get("on_host") and torch.accelerator.is_available()
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if on_host else nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint
