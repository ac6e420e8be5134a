"""The pipelines' contenders. The peers need the GPT rewritten as a list of layers."""

from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.contenders import Contender, Setting, Step, adamw, deepspeed_config, shoal_step
from shoal.losses import cross_entropy

STAGES, MICRO_BATCHES = 2, 4
# Where stages begin in `layers_of`: the fastest cuts found for each peer.
ONE_EACH, TWO_EACH = (0, 6, 10), (0, 3, 6, 8, 10)


class Entrance(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.weight, self.positions = model.tokens.weight, model.positions

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        return nn.functional.embedding(ids, self.weight) + self.positions(places)


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [Entrance(model), *model.blocks, nn.Sequential(model.norm, model.head)]


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, labels)[0]


def _torch(model: nn.Module, setting: Setting, zero_bubble: bool, reshard: bool | None) -> Step:
    from torch.distributed import pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape = (STAGES, dist.get_world_size() // STAGES)
    mesh = init_device_mesh(setting.device.type, shape, mesh_dim_names=("stage", "data"))
    rank, group = mesh["stage"].get_local_rank(), mesh["stage"].get_group()
    if reshard is not None:  # FSDP2 cannot share a parameter between two of its roots
        model.head.weight = nn.Parameter(model.tokens.weight.detach().clone())
    layers = layers_of(model.to(setting.device))
    bounds = list(pairwise(TWO_EACH if zero_bubble else ONE_EACH))
    mine = [rank, len(bounds) - 1 - rank] if zero_bubble else [rank]
    parts = nn.ModuleList(nn.Sequential(*layers[slice(*bounds[index])]) for index in mine)
    for part in parts if reshard is not None else ():
        for module in (*part, part):
            fully_shard(module, mesh=mesh["data"], reshard_after_forward=reshard)
    stages = [
        pipelining.PipelineStage(part, index, len(bounds), setting.device, group=group)
        for part, index in zip(parts, mine, strict=True)
    ]
    if zero_bubble:
        schedule = pipelining.ScheduleZBVZeroBubble(stages, MICRO_BATCHES, _loss)
    else:
        schedule = pipelining.Schedule1F1B(stages[0], MICRO_BATCHES, _loss)
    optimizer, first, last = adamw(parts), 0 in mine, len(bounds) - 1 in mine
    ends = [layers[0].weight] * first + [model.head.weight] * last

    def step(batch: Tensor) -> Tensor:
        losses: list[Tensor] = []
        inputs = [batch[:, :-1].contiguous()] * first
        options = {"target": batch[:, 1:], "losses": losses} if last else {}
        schedule.step(*inputs, **options, return_outputs=False)
        tied = [getattr(end.grad, "_local_tensor", end.grad) for end in ends]
        if len(tied) == 1:
            dist.all_reduce(tied[0], group=group)
        elif tied and tied[0] is not tied[1]:
            tied[1].copy_(tied[0].add_(tied[1]))
        optimizer.step()
        optimizer.zero_grad()
        # The benchmark reports the mean over all ranks.
        return STAGES * sum(losses, torch.zeros(())).detach() / MICRO_BATCHES

    return step


def _deepspeed(model: nn.Module, setting: Setting) -> Step:
    import deepspeed
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    deepspeed.init_distributed()
    tied = partial(TiedLayerSpec, "tokens", Entrance, model)
    head = tied(forward_fn=lambda layer, hidden: nn.functional.linear(hidden, layer.weight))
    module = PipelineModule([tied(), *model.blocks, model.norm, head], STAGES, loss_fn=_loss)
    config = deepspeed_config(setting, stage=0) | {
        "train_micro_batch_size_per_gpu": setting.workload.rows // MICRO_BATCHES,
        "gradient_accumulation_steps": MICRO_BATCHES,
    }
    engine = deepspeed.initialize(model=module, optimizer=adamw(module), config=config)[0]

    def step(batch: Tensor) -> Tensor:
        parts = ((part[:, :-1], part[:, 1:]) for part in batch.chunk(MICRO_BATCHES))
        return engine.train_batch(parts)

    return step


def _shoal(**options: object) -> Contender:
    return Contender(partial(shoal_step, pipeline=STAGES, micro_batches=MICRO_BATCHES, **options))


def _torch_peer(zero_bubble: bool, reshard: bool | None = None) -> Contender:
    return Contender(partial(_torch, zero_bubble=zero_bubble, reshard=reshard), is_peer=True)


ALONE = {
    "torch-1f1b": _torch_peer(zero_bubble=False),
    "torch-zb-v": _torch_peer(zero_bubble=True),
    "deepspeed": Contender(_deepspeed, is_peer=True),
    "shoal": _shoal(),
    "shoal-stock": _shoal(kernels="stock"),
    "shoal-collective": _shoal(transport="collective"),
    "shoal-1f1b": _shoal(schedule="1f1b"),
}
# Torch's ZB-V leaves weights without a gradient when FSDP2 reshards them, so that row is missing.
SHARDED = {
    "torch-1f1b-keep": _torch_peer(zero_bubble=False, reshard=False),
    "torch-1f1b-reshard": _torch_peer(zero_bubble=False, reshard=True),
    "torch-zb-v-keep": _torch_peer(zero_bubble=True, reshard=False),
    "shoal-2": _shoal(zero=2),
    "shoal-3": _shoal(zero=3),
    "shoal-3-collective": _shoal(zero=3, transport="collective"),
}
