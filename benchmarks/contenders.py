"""Each contender, set up as its own documentation advises, as a function that takes one step."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.workloads import Workload, loss_of

Step = Callable[[Tensor], Tensor]

# DeepSpeed's default buckets (5e8 elements) exceed these models and cost it time and memory.
DEEPSPEED_BUCKET = 5_000_000


@dataclass(frozen=True)
class Setting:
    workload: Workload
    precision: str
    clip_norm: float | None
    device: torch.device


@dataclass(frozen=True)
class Contender:
    prepare: Callable[[nn.Module, Setting], Step]
    league: str | None = ""  # it is compared with the peers of the same league
    is_peer: bool = False


def accommodate_peers() -> None:
    """In a rank: DeepSpeed wants ninja on the PATH, and the peers' chatter would bury the table."""
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def plain_loop(
    model: nn.Module,
    setting: Setting,
    autocast: bool,
    loss_fn: Callable[..., Tensor] = loss_of,
) -> Step:
    optimizer = adamw(model)

    def step(batch: Tensor) -> Tensor:
        with torch.autocast(setting.device.type, torch.bfloat16, enabled=autocast):
            loss = loss_fn(model, batch)
        loss.backward()
        if setting.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), setting.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _floor(model: nn.Module, setting: Setting) -> Step:
    model.to(setting.device, torch.bfloat16 if setting.precision == "bf16" else torch.float32)

    def step(batch: Tensor) -> Tensor:
        model.zero_grad()
        dtype = next(model.parameters()).dtype if batch.is_floating_point() else None
        loss = loss_of(model, batch.to(dtype=dtype))
        loss.backward()
        return loss.detach()

    return step


def _ddp(model: nn.Module, setting: Setting) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(
        model.to(setting.device), gradient_as_bucket_view=True
    )
    return plain_loop(wrapped, setting, autocast=setting.precision == "bf16")


def _suit_sharded_peers(model: nn.Module, setting: Setting) -> None:
    """Neither takes channels_last weights, or fp32 statistics beside bf16 weights."""
    model.to(memory_format=torch.contiguous_format)  # the images still choose channels_last kernels
    for norm in model.modules() if setting.precision == "bf16" else ():
        if isinstance(norm, nn.BatchNorm2d):
            for name in ("running_mean", "running_var"):
                setattr(norm, name, getattr(norm, name).bfloat16())


def fully_sharded(model: nn.Module, setting: Setting, reshard: bool, **more: Any) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    _suit_sharded_peers(model, setting)
    mesh = init_device_mesh(setting.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if setting.precision == "bf16" else None)
    blocks = model.get_submodule(setting.workload.blocks).children()
    for block in blocks if setting.workload.blocks else ():
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard, **more)
    # Backward needs the root's weights at once, so resharding them would only cost time.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False, **more)
    return model


def fsdp2_step(model: nn.Module, setting: Setting, reshard: bool) -> Step:
    return plain_loop(fully_sharded(model, setting, reshard), setting, autocast=False)


def deepspeed_config(setting: Setting, stage: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": setting.workload.rows,
        "gradient_clipping": setting.clip_norm or 0.0,
        "bf16": {"enabled": setting.precision == "bf16"},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": DEEPSPEED_BUCKET,
            "overlap_comm": setting.device.type != "cpu",
        },
        "steps_per_print": 10**9,
    }


def deepspeed_engine(
    model: nn.Module, setting: Setting, stage: int, package: str = "deepspeed", **more: Any
) -> Any:
    deepspeed = import_module(package)
    _suit_sharded_peers(model, setting)
    config = deepspeed_config(setting, stage) | more
    return deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]


def deepspeed_step(model: nn.Module, setting: Setting, stage: int, **more: Any) -> Step:
    return deepspeed_loop(deepspeed_engine(model, setting, stage, **more))


def deepspeed_loop(engine: Any) -> Step:
    def step(batch: Tensor) -> Tensor:
        narrow = batch.is_floating_point() and engine.bfloat16_enabled()
        loss = loss_of(engine, batch.bfloat16() if narrow else batch)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def shoal_step(model: nn.Module, setting: Setting, **options: Any) -> Step:
    import shoal

    options |= {"precision": setting.precision, "clip_norm": setting.clip_norm}
    engine = shoal.Engine(
        model, torch.optim.AdamW(model.parameters(), lr=1e-4), shoal.Config(**options)
    )
    return lambda batch: engine.train_step(batch, loss_of).loss


def _gem_miner(model: nn.Module, setting: Setting) -> Step:
    """As in the middle of its search, with some scores frozen out."""
    import shoal

    search = shoal.sparse.GemMiner(model, density=0.5, steps=10**6, rounds=10**3)
    optimizer = torch.optim.AdamW(search.scores, lr=1e-4)
    engine = shoal.Engine(model, optimizer, shoal.Config(zero=0, precision=setting.precision))
    search.attach(engine)
    with engine.shards(search.scores) as shards:
        for shard in shards:
            shard.mask(shard.values > 0.1)
    return lambda batch: engine.train_step(batch, loss_of).loss


CONTENDERS = {
    "floor": Contender(_floor, None),
    "ddp": Contender(_ddp, "0", is_peer=True),
    "fsdp2-keep": Contender(partial(fsdp2_step, reshard=False), "2", is_peer=True),
    "fsdp2-reshard": Contender(partial(fsdp2_step, reshard=True), "3", is_peer=True),
}
for _stage in (1, 2, 3):
    CONTENDERS[f"deepspeed-{_stage}"] = Contender(
        partial(deepspeed_step, stage=_stage), f"{_stage}", True
    )
for _stage in (0, 1, 2, 3):
    for _suffix, _options in {
        "": {},
        "-stock": {"kernels": "stock"},
        "-collective": {"transport": "collective"},
    }.items():
        CONTENDERS[f"shoal-{_stage}{_suffix}"] = Contender(
            partial(shoal_step, zero=_stage, **_options), f"{_stage}"
        )
ON_IMAGES = {
    name: CONTENDERS[name]
    for name in ("floor", "ddp", "shoal-0", "fsdp2-reshard", "deepspeed-3", "shoal-3")
} | {"shoal-0-gem-miner": Contender(_gem_miner, "0")}
