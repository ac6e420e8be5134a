"""`verify`, and what each of its ranks runs."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from shoal.config import Config
from shoal.data.batches import count_rows, take_rows
from shoal.data.loader import Share
from shoal.engine import Engine
from shoal.errors import ConfigError
from shoal.launcher import launch
from shoal.verification.reference import Reference, Tensors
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

    Rank 0 also holds the plain model, so that must fit on one device.
    """
    if isinstance(make_model, nn.Module) or isinstance(make_optimizer, torch.optim.Optimizer):
        raise ConfigError("verify takes functions that make the model, and its optimizer from it.")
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
    def made(device: torch.device | None = None) -> tuple[nn.Module, list[Any]]:
        torch.manual_seed(0)
        model = make_model()
        if device and any(each.is_meta for each in (*model.parameters(), *model.buffers())):
            raise ConfigError("verify needs a model with values, not one on the meta device.")
        optimizers = make_optimizer(model.to(device) if device else model)
        return model, list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]

    model, optimizers = made()
    with Engine(model, optimizers, config) as engine:
        ranks = engine.data_size * config.pipeline * config.tensor
        notes, reference, gradients = make_steady(model, config, ranks), None, Tensors()
        start = engine.full_state_dict()
        if engine.rank == 0:
            plain, plain_optimizers = made(engine.device)
            plain.load_state_dict(start)
            make_steady(plain, config, ranks)
            reference = Reference(plain, plain_optimizers, loss_fn, config)

        def read_gradients(*_: Any) -> None:
            found = ((name, each.grad) for name, each in model.named_parameters())
            gradients.clear()
            gradients.update({name: each.cpu().clone() for name, each in found if each is not None})

        optimizers[0].register_step_pre_hook(read_gradients)
        for batch in batches:
            rows = Share(engine.data_rank, engine.data_size).rows(count_rows(batch))
            result = engine.train_step(take_rows(batch, slice(rows.start, rows.stop)), loss_fn)
            weights = engine.full_state_dict()
            if result.skipped:
                notes.append(f"Step {engine.steps} was skipped, so only its loss is compared.")
            if reference:
                reference.follow(batch, result.loss, gradients, None if result.skipped else weights)
    if reference is None:
        return None
    worst = sorted(
        reference.differences.values(),
        key=lambda each: (each.excess <= 1, each.step * (each.excess > 1), -each.excess),
    )
    if len(worst) == 1 and worst[0].excess <= 1:
        raise ConfigError("Every step was skipped. Give more steps, or a lower loss scale.")
    return Verification(worst, reference.notes + notes)
