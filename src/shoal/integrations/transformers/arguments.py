"""What `TrainingArguments` and `shoal_config` say between them."""

from dataclasses import replace
from typing import Any

from shoal.config import Config
from shoal.deepspeed.config import Settings
from shoal.errors import ConfigError


def from_config(config: Config, args: Any) -> Config:
    """Each gives what the other leaves at its default."""
    _refuse_other_engines(args)
    if config.micro_batches != 1:
        raise ConfigError("Under Trainer, set gradient_accumulation_steps, not micro_batches.")
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else config.precision
    if config.precision not in ("fp32", precision):
        raise ConfigError(f"Config has precision={config.precision!r}, and the arguments differ.")
    limit = args.max_grad_norm if args.max_grad_norm > 0 else None
    if config.clip_norm and args.max_grad_norm not in (config.clip_norm, 1.0):
        raise ConfigError(f"clip_norm is {config.clip_norm}, but max_grad_norm is {limit}.")
    return replace(
        config,
        precision=precision,  # type: ignore[arg-type]
        clip_norm=config.clip_norm or limit,
        compile=config.compile or args.torch_compile,
        device=args.device.type,
    )


def from_deepspeed(settings: Settings, args: Any) -> Config:
    """Fills each "auto" as Transformers does, but those that need the number of steps."""
    _refuse_other_engines(args)
    known = {
        path: (getattr(args, name), name)
        for path, name in {
            "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
            "gradient_accumulation_steps": "gradient_accumulation_steps",
            "gradient_clipping": "max_grad_norm",
            "fp16.enabled": "fp16",
            "bf16.enabled": "bf16",
            "optimizer.params.lr": "learning_rate",
            "optimizer.params.eps": "adam_epsilon",
            "optimizer.params.weight_decay": "weight_decay",
            "scheduler.params.warmup_max_lr": "learning_rate",
        }.items()
    }
    known["optimizer.params.betas"] = [args.adam_beta1, args.adam_beta2], "adam_beta1 and 2"
    settings.fill(known)
    config = settings.config(compile=bool(args.torch_compile), device=args.device.type)
    settings.batch(config.data_place(0, args.world_size)[1])
    return config


def fill_steps(settings: Settings, args: Any, steps: int) -> None:
    warm_up = max(args.get_warmup_steps(steps), 1)
    settings.fill(
        {
            "scheduler.params.total_num_steps": (steps, "the number of steps"),
            "scheduler.params.warmup_num_steps": (warm_up, "warmup_steps"),
        }
    )


def _refuse_other_engines(args: Any) -> None:
    for name in ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size"):
        if getattr(args, name, None):
            raise ConfigError(f"Remove {name} from the arguments; shoal_config sets the layout.")
    if args.n_gpu > 1:
        raise ConfigError("Shoal needs a process for each GPU; start the script with `shoal run`.")
