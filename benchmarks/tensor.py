"""The contenders for tensor parallelism and for recomputation, on Transformers' Llama."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contenders import (
    Contender,
    Setting,
    Step,
    deepspeed_step,
    fsdp2_step,
    shoal_step,
)
from benchmarks.workloads import loss_of


def _torch(model: nn.Module, setting: Setting, vocabulary: bool) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, parallel

    column, row = parallel.ColwiseParallel, parallel.RowwiseParallel
    plan = {f"model.layers.*.*.{name}_proj": column() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": row() for name in ("o", "down")}
    if vocabulary:
        plan["model.embed_tokens"] = row(input_layouts=Replicate())
        plan["lm_head"] = column(use_local_output=False)
    mesh = init_device_mesh(setting.device.type, (dist.get_world_size(),))
    parallel.parallelize_module(model.to(setting.device), mesh, plan)
    # The fused kernel takes DTensors or plain tensors, but not both at once.
    groups = [
        {"params": [each for each in model.parameters() if isinstance(each, DTensor) == split]}
        for split in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)

    def step(batch: Tensor) -> Tensor:
        with parallel.loss_parallel() if vocabulary else nullcontext():
            if vocabulary:
                logits = model(batch[:, :-1]).logits
                loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            else:
                loss = loss_of(model, batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _deepspeed(model: nn.Module, setting: Setting) -> Step:
    split = {"tensor_parallel": {"autotp_size": dist.get_world_size()}}
    return deepspeed_step(model, setting, stage=0, **split)


def _shoal(model: nn.Module, setting: Setting, **options: object) -> Step:
    return shoal_step(model, setting, tensor=dist.get_world_size(), **options)


def _fsdp2_recomputing(model: nn.Module, setting: Setting, reshard: bool) -> Step:
    model.gradient_checkpointing_enable()  # torch's non-reentrant checkpoint, around each block
    return fsdp2_step(model, setting, reshard)


SPLIT = {
    "torch": Contender(partial(_torch, vocabulary=False), is_peer=True),
    "torch-vocabulary": Contender(partial(_torch, vocabulary=True), is_peer=True),
    "deepspeed": Contender(_deepspeed, is_peer=True),
    "shoal": Contender(_shoal),
    "shoal-sequence": Contender(partial(_shoal, sequence_parallel=True)),
    "shoal-stock": Contender(partial(_shoal, kernels="stock")),
    "shoal-collective": Contender(partial(_shoal, transport="collective")),
}
RECOMPUTING = {
    "fsdp2-keep": Contender(partial(_fsdp2_recomputing, reshard=False), is_peer=True),
    "fsdp2-reshard": Contender(partial(_fsdp2_recomputing, reshard=True), is_peer=True),
    "shoal": Contender(partial(shoal_step, zero=3, recompute=True)),
    "shoal-selective": Contender(partial(shoal_step, zero=3, recompute="selective")),
    "shoal-none": Contender(partial(shoal_step, zero=3)),
}
