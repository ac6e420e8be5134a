"""The keys of a DeepSpeed config, and what Shoal makes of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

HINT = "hint"  # it tunes something that Shoal does not have, or does by itself


class Lacking(NamedTuple):
    """A feature that is refused, unless the value turns it off."""

    feature: str


def truth(value: Any) -> bool:
    """true or false"""
    return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]


def number(value: Any) -> float:
    """a number from 0"""
    if isinstance(value, bool) or not 0 <= float(value) < float("inf"):
        raise ValueError
    return float(value)


def whole(value: Any) -> int:
    """a whole number from 0"""
    if not number(value).is_integer():
        raise ValueError
    return int(float(value))


def count(value: Any) -> int:
    """a whole number from 1"""
    if not whole(value):
        raise ValueError
    return whole(value)


def text(value: Any) -> str:
    """text"""
    return str.__str__(value)


def one_of(*choices: Any) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        return {str(each): each for each in choices}[str(value).lower().removesuffix(".0")]

    read.__doc__ = f"one of {', '.join(map(str, choices))}"
    return read


def _hints(prefix: str, names: str) -> dict[str, str]:
    return dict.fromkeys((prefix + name for name in names.split()), HINT)


_ZERO = "zero_optimization."
_SCALING = {
    "loss_scale": number,
    "initial_scale_power": whole,
    "loss_scale_window": count,
    "hysteresis": whole,
    "consecutive_hysteresis": truth,
    "min_loss_scale": number,
}
_QUANTISING = Lacking("quantised exchanges")
_NARROW_STATE = Lacking("16-bit masters or optimizer state")

# A block with no entries of its own here is taken whole.
KEYS: dict[str, Callable[[Any], Any] | Lacking | str] = {
    "train_batch_size": count,
    "train_micro_batch_size_per_gpu": count,
    "gradient_accumulation_steps": count,
    "gradient_clipping": number,
    "dataloader_drop_last": truth,
    "gradient_allreduce_op": one_of("mean"),
    "managed_gradient_accumulation": one_of("true"),
    "optimizer.type": text,
    "scheduler.type": text,
    "fp16.enabled": truth,
    "bf16.enabled": truth,
    "torch_autocast.enabled": truth,
    "torch_autocast.dtype": text,
    **{f"fp16.{name}": kind for name, kind in _SCALING.items()},
    f"{_ZERO}stage": one_of(0, 1, 2, 3),
    f"{_ZERO}cpu_offload": truth,
    f"{_ZERO}cpu_offload_param": truth,
    f"{_ZERO}offload_optimizer.device": one_of("none", "cpu", "nvme"),
    f"{_ZERO}offload_param.device": one_of("none", "cpu", "nvme"),
    f"{_ZERO}offload_optimizer.nvme_path": text,
    f"{_ZERO}offload_param.nvme_path": text,
    "tensor_parallel.autotp_size": whole,
    "activation_checkpointing.partition_activations": truth,
    "activation_checkpointing.cpu_checkpointing": truth,
    **_hints(
        "",
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level aio
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients
        gradient_predivide_factor communication_data_type sparse_gradients disable_allgather
        disable_python_gc graph_harvesting timers comms_logger pipeline cuda_visible_devices
        optimizer.legacy_fusion fp16.auto_cast data_types.grad_accum_dtype
        torch_autocast.lower_precision_safe_modules checkpoint.tag_validation
        checkpoint.parallel_write checkpoint.load_universal tensor_parallel.tp_overlap_comm""",
    ),
    **_hints("bf16.", f"immediate_grad_update check_grad_overflow {' '.join(_SCALING)}"),
    **_hints(
        _ZERO,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size allgather_sequential overlap_comm sub_group_size
        compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights
        elastic_checkpoint cpu_offload_use_pin_memory prefetch_bucket_size max_live_parameters
        param_persistence_threshold model_persistence_threshold max_reuse_distance leaf_module
        gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save legacy_stage1
        module_granularity_threshold use_all_reduce_for_fetch_params ignore_unused_parameters
        round_robin_gradients parameter_alignment zero_hpz_partition_size memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings
        enable_sanity_checks""",
    ),
    **_hints(f"{_ZERO}offload_param.", "buffer_count buffer_size max_in_cpu pin_memory"),
    **_hints(
        f"{_ZERO}offload_optimizer.",
        """buffer_count pin_memory pipeline_read pipeline_write fast_init ratio super_offload
        cpuadam_cores_perc""",
    ),
    **_hints(
        "activation_checkpointing.",
        "contiguous_memory_optimization number_checkpoints synchronize_checkpoint_boundary profile",
    ),
    f"{_ZERO}zenflow": Lacking("ZenFlow's delayed updates"),
    f"{_ZERO}zero_quantized_weights": _QUANTISING,
    f"{_ZERO}zero_quantized_nontrainable_weights": _QUANTISING,
    f"{_ZERO}zero_quantized_gradients": _QUANTISING,
    "fp16.fp16_master_weights_and_grads": _NARROW_STATE,
    "bf16.bf16_master_weights_and_grads": _NARROW_STATE,
    "bf16.bf16_optimizer_states": _NARROW_STATE,
    "checkpoint.use_node_local_storage": Lacking("checkpoints on each host's own disk"),
    "amp": Lacking("Apex AMP; use the bf16 or fp16 block"),
    "compile": Lacking("DeepCompile; use shoal.Config(compile=True)"),
    "sequence_parallel_size": Lacking("Ulysses sequence parallelism"),
    "flops_profiler": Lacking("DeepSpeed's profiler; use shoal.Monitor"),
    **dict.fromkeys(
        ("tensorboard", "wandb", "comet", "csv_monitor"),
        Lacking("DeepSpeed's monitors; use shoal.Monitor"),
    ),
    **{
        name: Lacking(name.replace("_", " "))
        for name in """sparse_attention curriculum_learning data_efficiency compression_training
        progressive_layer_drop autotuning elasticity hybrid_engine weight_quantization eigenvalue
        expert_parallel nebula""".split()  # noqa: SIM905
    },
}
