"""Finds out whether an unknown optimizer can be sharded, by running a miniature of it.

Some (Prodigy, D-Adaptation) sum over all their parameters. With only one rank's share they would
run without complaint, as another algorithm.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn, optim

from shoal.errors import ConfigError
from shoal.zero.counts import Counts

_STEPS = 12


def check_separable(optimizer: optim.Optimizer, in_parts: bool) -> None:
    """`in_parts`: a step will be several calls, as it is for offloaded state."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return
    try:
        alone = _train_miniature(optimizer, company=False, in_parts=False)
        others = [_train_miniature(optimizer, True, each) for each in {False, in_parts}]
    except Exception:  # one that needs real shapes shows nothing either way
        return
    if not all(torch.allclose(alone, each, rtol=1e-4, atol=0, equal_nan=True) for each in others):
        raise ConfigError(
            f"{type(optimizer).__name__}'s update of one parameter depends on the others, so its "
            "state cannot be divided. Use Config(zero=0), with no pipeline, tensor or offload."
        )


def _train_miniature(optimizer: optim.Optimizer, company: bool, in_parts: bool) -> Tensor:
    """How far the first parameter moves, with or without gradients for the others."""
    originals = [each for group in optimizer.param_groups for each in group["params"]]
    generator = torch.Generator().manual_seed(0)
    small = [
        nn.Parameter(torch.randn([min(size, 4) for size in each.shape], generator=generator))
        for each in originals
    ]
    memo: dict[int, Any] = {id(each): tiny for each, tiny in zip(originals, small, strict=True)}
    for original, tiny in zip(originals, small, strict=True):
        vars(tiny).update(vars(original))
        for value in optimizer.state.get(original, {}).values():
            if isinstance(value, Tensor) and value.shape == original.shape:
                memo[id(value)] = torch.zeros_like(tiny)
    miniature = object.__new__(type(optimizer))
    # A scheduler's wrapper of `step` belongs to the original.
    fields = {name: value for name, value in vars(optimizer).items() if name != "step"}
    fields |= {name: {} for name in fields if name.startswith("_optimizer_")}
    vars(miniature).update(copy.deepcopy(fields, memo))
    for group in miniature.param_groups:
        if group.get("lr") == 0:  # the start of a warm-up
            group["lr"] = group.get("initial_lr", 1e-3)
    gradients = [torch.randn(tiny.shape, generator=generator) for tiny in small]
    start = small[0].detach().clone()
    with torch.random.fork_rng(devices=[]):
        for step in range(_STEPS):
            generator.manual_seed(step)
            for index in range(len(small) if company else 1):
                noise = torch.randn(small[index].shape, generator=generator)
                small[index].grad = (gradients[index] + 0.3 * noise) * (1 + index % 3)
            torch.default_generator.manual_seed(step)
            counts, held_back = Counts([miniature]), [tiny.grad for tiny in small]
            for call in (small[:1], small[1:]) if in_parts else (small,):
                for tiny, gradient in zip(small, held_back, strict=True):
                    tiny.grad = gradient if any(tiny is each for each in call) else None
                with counts.one_call(call):
                    miniature.step()
    return small[0].detach() - start
