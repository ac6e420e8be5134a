"""`deepspeed.zero`: building a model that no rank has room for, and reaching its weights."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shoal.deepspeed.comm import init_distributed
from shoal.engine import Engine
from shoal.errors import ShoalError
from shoal.zero.fill import replace_data

_SMALL = 1 << 16  # bytes; such parameters stay as they are


@contextmanager
def Init(
    *_: Any, enabled: bool = True, dtype: torch.dtype | None = None, **__: Any
) -> Iterator[None]:
    """Constructors run as always, but rank 0's values go to files, and the others' are dropped.

    An engine starts from rank 0's weights. Until one does, the others' are on the meta device.
    """
    if not enabled:
        yield
        return
    init_distributed()
    placed: dict[int, nn.Parameter] = {}
    scratch = torch.empty(0, dtype=torch.uint8)

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal scratch
        if type(parameter) is not nn.Parameter or id(parameter) in placed or not parameter.is_cpu:
            return
        values = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        if values.nbytes > _SMALL and values.is_contiguous():
            placed[id(parameter)] = parameter
            if dist.get_rank() == 0:
                values = _in_a_file(values)
            else:  # all on the same memory, so that initialisers draw as many numbers
                scratch = max(scratch, scratch.new_empty(values.nbytes), key=len)
                values = scratch[: values.nbytes].view(values.dtype).view(values.shape)
        parameter.data = values

    try:
        with register_module_parameter_registration_hook(place):
            yield
    finally:
        for parameter in placed.values() if dist.get_rank() else ():
            replace_data(parameter, parameter.data.to("meta"))


def _in_a_file(values: Tensor) -> Tensor:
    """The file has no name, and goes with the tensor."""
    with tempfile.NamedTemporaryFile(prefix="shoal-") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, values.nbytes)
        except OSError as error:
            raise ShoalError(f"zero.Init needs room in {file.name}; set TMPDIR: {error}") from None
        mapped = torch.from_file(file.name, True, values.numel(), dtype=values.dtype)
    return mapped.view(values.shape).copy_(values)


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Inside, each rank has these weights. With `modifier_rank`, that rank's edits persist."""
    given = [] if params is None or not enabled else [params] if torch.is_tensor(params) else params
    by_engine: dict[Engine | None, list[Any]] = {}
    for parameter in (each for each in given if each is not None):
        by_engine.setdefault(Engine.holding(parameter), []).append(parameter)
    with ExitStack() as stack:
        for engine, parameters in by_engine.items():
            if engine is None:
                stack.enter_context(_from_rank_zero(parameters, modifier_rank))
            elif modifier_rank is None:
                stack.enter_context(engine.present(parameters))
            else:
                stack.enter_context(engine.gathered(parameters, editor=modifier_rank))
        yield


@contextmanager
def _from_rank_zero(parameters: list[nn.Parameter], editor: int | None) -> Iterator[None]:
    """Before there is an engine. Only what `Init` has placed needs anything."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    group = None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")
    absent = torch.tensor([[each.is_meta, dist.get_rank() == 0] for each in parameters]).int()
    absent[:, 1] *= absent[:, 0]
    dist.all_reduce(absent, group=group)
    placed = [p for p, (some, first) in zip(parameters, absent, strict=True) if some and not first]
    borrowed = [each for each in placed if each.is_meta]
    for parameter in borrowed:
        replace_data(parameter, torch.empty_like(parameter, device="cpu"))
    for parameter in placed:
        dist.broadcast(parameter.data, 0, group)
    yield
    for parameter in placed if editor else ():
        dist.broadcast(parameter.data, editor, group)
    for parameter in borrowed:
        replace_data(parameter, parameter.data.to("meta"))
