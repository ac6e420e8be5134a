"""DeepSpeed's interface on Shoal's engine: `import shoal.deepspeed as deepspeed`."""

from enum import Enum
from operator import attrgetter
from typing import Any

import torch

from shoal.deepspeed import checkpointing, comm, names, optimizers, pipe, schedules, zero
from shoal.deepspeed.comm import init_distributed
from shoal.deepspeed.engine import DeepSpeedEngine
from shoal.deepspeed.names import lacking
from shoal.deepspeed.pipe import PipelineEngine, PipelineModule, RepeatingLoader
from shoal.deepspeed.saving import clone_tensors_for_torch_save
from shoal.deepspeed.start import add_config_arguments, initialize
from shoal.engine import Engine

__all__ = [
    "DeepSpeedEngine",
    "PipelineEngine",
    "PipelineModule",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "init_distributed",
    "initialize",
    "zero",
]
__version__ = "0.20.4"  # the release whose behaviour this follows
__getattr__ = names.missing_from(__name__)

get_accelerator = comm.Accelerator
init_inference = lacking("init_inference", "initialize() with no optimizer, or a serving engine")


def _full_weight(parameter: torch.Tensor) -> torch.Tensor:
    if (engine := Engine.holding(parameter)) is None:
        return parameter.detach().float()
    with engine.shards([parameter]) as (shard,):
        return shard.whole(shard.values).float()


def _not_needed(*_: Any, **__: Any) -> list[Any]:
    """Shoal's ranks may take different paths through any module."""
    return []


def _refused(remedy: str, *each: str) -> dict[str, Any]:
    return {name: lacking(name, remedy) for name in each}


_PARTITIONS = {
    "Init": zero.Init,
    "GatheredParameters": zero.GatheredParameters,
    "ZeroParamStatus": Enum("ZeroParamStatus", "AVAILABLE NOT_AVAILABLE INFLIGHT"),
    "register_external_parameter": _not_needed,
}
_PIPE = {name: vars(pipe)[name] for name in ("LayerSpec", "TiedLayerSpec", "PipelineModule")}
_ADAM = {name: vars(optimizers)[name] for name in ("FusedAdam", "DeepSpeedCPUAdam")}
_EXPERTS = "a Transformers mixture of experts, which Shoal shards"
_TO_FP32 = _refused(
    "`shoal convert`, then `shoal export`",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
    "convert_zero_checkpoint_to_fp32_state_dict",
)

names.publish(
    __name__,
    {
        "accelerator": {"get_accelerator": get_accelerator},
        "checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
        "checkpointing": {},
        "ops.adam": _ADAM,
        "ops.adam.fused_adam": _ADAM,
        "ops.adam.cpu_adam": _ADAM,
        "ops.lamb": {"FusedLamb": optimizers.Lamb},
        "ops.lion": dict.fromkeys(("FusedLion", "DeepSpeedCPULion"), optimizers.Lion),
        "pipe": {},
        "runtime.activation_checkpointing.checkpointing": {
            name: value for name, value in vars(checkpointing).items() if name[0] != "_"
        },
        "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
        "runtime.lr_schedules": {e.__name__: e for e in schedules.Schedule.__subclasses__()},
        "runtime.pipe": _PIPE,
        "runtime.pipe.module": _PIPE,
        "runtime.pipe.engine": {"PipelineEngine": PipelineEngine},
        "runtime.zero.partition_parameters": _PARTITIONS,
        "utils": {
            "RepeatingLoader": RepeatingLoader,
            "set_z3_leaf_modules": _not_needed,
            "safe_get_full_fp32_param": _full_weight,
            "safe_get_full_grad": attrgetter("grad"),
            **_refused("engine.shoal.save()", "safe_get_full_optimizer_state"),
        },
        "zero": _PARTITIONS,
        "utils.zero_to_fp32": _TO_FP32,
        "moe.layer": _refused(_EXPERTS, "MoE"),
        "moe.utils": _refused(_EXPERTS, "split_params_into_different_moe_groups_for_optimizer"),
        "runtime.utils": _refused("engine.shoal.memory()", "see_memory_usage"),
        "sequence.layer": _refused("Config(sequence_parallel=True)", "DistributedAttention"),
        "profiling.flops_profiler": _refused("shoal.Monitor", "FlopsProfiler", "get_model_profile"),
    },
)
