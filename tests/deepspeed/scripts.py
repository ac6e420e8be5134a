"""Training scripts that take the `deepspeed` module as an argument, so that both can run them."""

import contextlib
import io
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.reference import share_of, tokens

ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "torch_adam": True}  # which compiles nothing


def real():
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it would compile its shared-memory all-reduce
    deepspeed.init_distributed("gloo")
    deepspeed.utils.groups.mpu = None  # a pipeline leaves its own behind
    return deepspeed


def ours():
    import shoal.deepspeed

    return shoal.deepspeed


class Language(nn.Module):
    """With a tie, a frozen layer, a buffer, and sizes that divide by nothing."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen, self.inner = nn.Embedding(29, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.head = nn.Linear(7, 29, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("gain", torch.rand(7) + 0.5)

    def forward(self, ids):
        hidden = self.inner(self.frozen(self.embed(ids[:, :-1])).tanh())
        return token_loss(self.head(hidden * self.gain.to(hidden.dtype)), ids[:, 1:])


def token_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def config_of(stage, accumulation=2, **more):
    return {
        "train_batch_size": 6 * accumulation,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_allow_untested_optimizer": True,
    } | more


def start(deepspeed, config, seed=0):
    torch.manual_seed(seed)
    model = Language()
    groups = [
        {"params": [model.inner.bias], "weight_decay": 0.0},
        {"params": [model.inner.weight, model.embed.weight]},
    ]
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def train(engine, updates):
    """The mean loss of each micro-batch."""
    steps, losses = engine.gradient_accumulation_steps(), []
    for number in range(engine.global_steps * steps, (engine.global_steps + updates) * steps):
        loss = engine(share_of(tokens(number % 5, rows=6)))
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    dist.all_reduce(total := torch.stack(losses))
    return total / dist.get_world_size()


def pipeline(deepspeed, stage, stages, updates, **options):
    pipe = deepspeed.pipe
    layers = [
        pipe.TiedLayerSpec("words", nn.Embedding, 29, 8),
        *(pipe.LayerSpec(nn.Linear, 8, 8) for _ in range(2)),
        torch.tanh,
        *(pipe.LayerSpec(nn.Linear, 8, 8) for _ in range(2)),
        pipe.TiedLayerSpec("words", nn.Embedding, 29, 8, forward_fn=lambda m, x: x @ m.weight.T),
    ]
    model = pipe.PipelineModule(layers, stages, loss_fn=token_loss, seed_layers=True, **options)
    data = [(ids[:-1], ids[1:]) for ids in tokens(0, rows=36)]
    engine, _, loader, _ = deepspeed.initialize(
        model=model, training_data=data, config=config_of(stage, gradient_clipping=0)
    )
    losses = [float(engine.train_batch()) for _ in range(updates)]
    return torch.tensor([*losses, float(engine.eval_batch(iter(loader)))])
