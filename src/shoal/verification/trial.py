"""`verify`, and what each of its ranks runs."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from shoal.comm.world import placement
from shoal.config import Config
from shoal.data.batches import count_rows, take_rows
from shoal.data.loader import Share
from shoal.engine import Engine
from shoal.errors import ConfigError
from shoal.launcher import launch
from shoal.structure import listed
from shoal.verification.reference import Reference, Step, Tensors
from shoal.verification.report import Verification
from shoal.verification.steady import make_steady


def verify(
    make_model: Callable[[], nn.Module],
    make_optimizer: Callable[[nn.Module], Any],
    batches: Iterable[Any],
    loss_fn: Callable[[Any, Any], Any],
    config: Config,
    ranks: int,
    *,
    steps: int = 3,
) -> Verification:
    """Starts `ranks` processes, trains on the first `steps` global batches, and prints the result.

    Rank 0 also holds two plain models, with their gradients and one optimizer.
    """
    if isinstance(make_model, nn.Module) or isinstance(make_optimizer, torch.optim.Optimizer):
        raise ConfigError("verify takes functions that make the model, and its optimizer from it.")
    if placement()[1] > 1:
        raise ConfigError("verify starts its own ranks, so call it under plain `python`.")
    if not (taken := list(islice(batches, steps))):
        raise ConfigError("verify needs at least one batch.")
    result = launch(run_trial, ranks, make_model, make_optimizer, taken, loss_fn, config)[0]
    assert result is not None
    print(result)
    return result


def run_trial(
    make_model: Callable[[], nn.Module],
    make_optimizer: Callable[[nn.Module], Any],
    batches: list[Any],
    loss_fn: Callable[[Any, Any], Any],
    config: Config,
) -> Verification | None:
    def made() -> nn.Module:
        torch.manual_seed(0)
        model = make_model()
        if any(each.is_meta for each in (*model.parameters(), *model.buffers())):
            raise ConfigError("verify needs a model with values, not one on the meta device.")
        return model

    def plain() -> nn.Module:
        twin = made().to(engine.device)
        twin = twin if config.precision == "fp32" else twin.float()
        twin.load_state_dict(start)
        make_steady(twin, config, engine.data_size)
        return twin

    optimizers = listed(make_optimizer(model := made()))
    with Engine(model, optimizers, config) as engine:
        notes, start = make_steady(model, config, engine.data_size), engine.full_state_dict()
        reference = None
        if engine.rank == 0:
            models = plain(), plain()
            reference = Reference(models, listed(make_optimizer(models[0])), loss_fn, config)
        gradients = _reading_gradients(model, optimizers)
        for batch in batches:
            rows = Share(engine.data_rank, engine.data_size).rows(count_rows(batch))
            mine = take_rows(batch, slice(rows.start, rows.stop))
            while (result := engine.train_step(mine, loss_fn)).skipped and engine.loss_scale > 1:
                state = engine.full_state_dict()  # the scale is settling, but buffers have moved
                if reference:
                    reference.model.load_state_dict(state)
            step = Step(result, gradients[0], gradients[-1], engine.full_state_dict())
            if reference:
                reference.follow(batch, step)
    if reference is None:
        return None
    worst = sorted(
        reference.differences.values(),
        key=lambda each: (each.excess <= 1, each.step * (each.excess > 1), -each.excess),
    )
    if worst[0].excess <= 1 and not any(each.kind == "gradient" for each in worst):
        raise ConfigError("No step had finite gradients, in plain PyTorch either.")
    return Verification(worst, reference.notes + notes)


def _reading_gradients(model: nn.Module, optimizers: list[Any]) -> list[Tensors]:
    """Each step fills the list: before the optimizers' own hooks, and after them if any exist."""
    gradients = [Tensors()]

    def read(place: int, *_: Any) -> None:
        found = ((name, each.grad) for name, each in model.named_parameters())
        gradients[place] = {name: each.cpu().clone() for name, each in found if each is not None}

    if any(len(each._optimizer_step_pre_hooks) > 1 for each in optimizers):  # one is the engine's
        gradients.append(Tensors())
        optimizers[-1].register_step_pre_hook(partial(read, 1))
    first = optimizers[0].register_step_pre_hook(partial(read, 0))
    optimizers[0]._optimizer_step_pre_hooks.move_to_end(first.id, last=False)
    return gradients
