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

from benchmarks.workloads import Workload

Step = Callable[[Tensor], Tensor]

# DeepSpeed's default buckets (5e8 elements) exceed these models and cost it time and memory.
DEEPSPEED_BUCKET = 5_000_000


@dataclass(frozen=True)
class Setting:
    workload: Workload
    precision: str
    clip_norm: float | None = None
    optimizer: str = "adamw"
    micro_batches: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009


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
    return torch.optim.AdamW(_trained(model), lr=1e-4, fused=True)


def optimizers_for(model: nn.Module, kind: str) -> list[torch.optim.Optimizer]:
    if kind == "sgd":  # its fused kernel takes no DTensor
        is_plain = type(next(model.parameters())) is nn.Parameter
        kernel = {"fused": True} if is_plain else {"foreach": True}
        return [torch.optim.SGD(_trained(model), lr=1e-3, momentum=0.9, **kernel)]
    if kind == "adadelta":
        return [torch.optim.Adadelta(_trained(model))]
    if kind == "muon":
        matrices = {each for each in model.blocks.parameters() if each.dim() == 2}
        groups = [[e for e in _trained(model) if (e in matrices) == is_] for is_ in (True, False)]
        return [torch.optim.Muon(groups[0]), torch.optim.AdamW(groups[1], lr=1e-4, fused=True)]
    return [adamw(model)]


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


def plain_loop(
    model: nn.Module,
    setting: Setting,
    autocast: bool,
    loss_fn: Callable[..., Tensor] | None = None,
    before_pass: Callable[[bool], object] = lambda is_last: None,
) -> Step:
    optimizers, count = optimizers_for(model, setting.optimizer), setting.micro_batches

    def step(batch: Tensor) -> Tensor:
        for index, part in enumerate(batch.chunk(count)):
            before_pass(index == count - 1)
            with torch.autocast(setting.device.type, torch.bfloat16, enabled=autocast):
                loss = (loss_fn or setting.workload.loss)(model, part)
            (loss / count).backward()
        if setting.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), setting.clip_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def _floor(model: nn.Module, setting: Setting) -> Step:
    model.to(setting.device, torch.bfloat16 if setting.precision == "bf16" else torch.float32)

    def step(batch: Tensor) -> Tensor:
        model.zero_grad()
        dtype = next(model.parameters()).dtype if batch.is_floating_point() else None
        for part in batch.to(dtype=dtype).chunk(setting.micro_batches):
            (loss := setting.workload.loss(model, part)).backward()
        return loss.detach()

    return step


def _ddp(model: nn.Module, setting: Setting) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(
        model.to(setting.device), gradient_as_bucket_view=True
    )
    syncing = partial(setattr, wrapped, "require_backward_grad_sync")  # as `no_sync` does
    return plain_loop(wrapped, setting, setting.precision == "bf16", before_pass=syncing)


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
    lists = map(model.get_submodule, setting.workload.blocks.split())
    for block in [block for each in lists for block in each.children()]:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard, **more)
    # Backward needs the root's weights at once, so resharding them would only cost time.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False, **more)
    return model


def fsdp2_step(model: nn.Module, setting: Setting, reshard: bool) -> Step:
    return plain_loop(fully_sharded(model, setting, reshard), setting, autocast=False)


def _fsdp2_accumulating(model: nn.Module, setting: Setting) -> Step:
    """It exchanges once a step, as stage 1 does, and keeps whole weights and gradients for that."""
    fully_sharded(model, setting, reshard=False)

    def before_pass(is_last: bool) -> None:
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
        model.set_is_last_backward(is_last)

    return plain_loop(model, setting, autocast=False, before_pass=before_pass)


def deepspeed_config(setting: Setting, stage: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": setting.workload.rows // setting.micro_batches,
        "gradient_accumulation_steps": setting.micro_batches,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": setting.clip_norm or 0.0,
        "bf16": {"enabled": setting.precision == "bf16"},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": DEEPSPEED_BUCKET,
            "stage3_gather_16bit_weights_on_model_save": True,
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
    if setting.optimizer == "muon":  # torch's cannot step on flat partitions, so it has its own
        config["optimizer"] = {"type": "Muon", "params": {"lr": 1e-3, "torch_adam": True}}
        config["zero_optimization"]["reduce_scatter"] = False
        return deepspeed.initialize(model=model, model_parameters=_trained(model), config=config)[0]
    (optimizer,) = optimizers_for(model, setting.optimizer)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def deepspeed_step(model: nn.Module, setting: Setting, stage: int, **more: Any) -> Step:
    return deepspeed_loop(deepspeed_engine(model, setting, stage, **more), setting)


def deepspeed_loop(engine: Any, setting: Setting) -> Step:
    def step(batch: Tensor) -> Tensor:
        narrow = batch.is_floating_point() and engine.bfloat16_enabled()
        for part in (batch.bfloat16() if narrow else batch).chunk(setting.micro_batches):
            engine.backward(loss := setting.workload.loss(engine, part))
            engine.step()
        return loss.detach()

    return step


def shoal_step(model: nn.Module, setting: Setting, **options: Any) -> Step:
    import shoal

    options |= {"precision": setting.precision, "clip_norm": setting.clip_norm}
    config = shoal.Config(**{"micro_batches": setting.micro_batches} | options)
    engine = shoal.Engine(model, optimizers_for(model, setting.optimizer), config)
    return lambda batch: engine.train_step(batch, setting.workload.loss).loss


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
    return lambda batch: engine.train_step(batch, setting.workload.loss).loss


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
ACCUMULATING = Contender(_fsdp2_accumulating, "2", is_peer=True)
ON_IMAGES = {
    name: CONTENDERS[name]
    for name in ("floor", "ddp", "shoal-0", "fsdp2-reshard", "deepspeed-3", "shoal-3")
} | {"shoal-0-gem-miner": Contender(_gem_miner, "0")}
