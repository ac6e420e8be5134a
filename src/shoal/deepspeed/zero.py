"""`deepspeed.zero`: building a model that no rank has room for, and reaching its weights."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as modules

from shoal.comm.world import choose_device
from shoal.deepspeed.comm import get_local_rank, init_distributed
from shoal.engine import Engine
from shoal.errors import ShoalError

_SMALL = 1 << 16  # bytes; such parameters stay in memory
_BUILDING = "_shoal_building"  # on a parameter that `Init` has seen: whether that is under way


class _Builder:
    """The first rank of each host writes files. The others' initialisers write to scratch."""

    def __init__(self, folder: str, dtype: torch.dtype | None) -> None:
        self._folder, self._dtype, self._writes = folder, dtype, get_local_rank() == 0
        self._parameters: list[nn.Parameter] = []
        self._files: dict[int, tuple[str, Tensor]] = {}  # by address, which the tensor keeps
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def take(self, _: nn.Module, __: str, member: nn.Module | nn.Parameter | None) -> None:
        """A module too, since a deep copy's parameters are never registered."""
        for parameter in member.parameters() if isinstance(member, nn.Module) else [member]:
            is_new = type(parameter) is nn.Parameter and not vars(parameter).get(_BUILDING)
            if is_new and parameter is not None and parameter.is_cpu:
                vars(parameter)[_BUILDING] = True
                self._parameters.append(parameter)
                dtype = self._dtype if parameter.is_floating_point() else None
                parameter.data = self._placed(parameter.data.to(dtype=dtype))

    def finish(self) -> None:
        """All ranks of a host map the files, copy on write, so each has an ordinary model."""
        entries: list[Any] = []
        for parameter in self._parameters:
            vars(parameter)[_BUILDING] = False
            if self._writes:
                values = self._placed(parameter.data)  # it may have been given new data
                entries.append(self._files.get(values.data_ptr(), [values])[0])
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, entries)
        if len(entries := everyones[dist.get_rank() - get_local_rank()]) != len(self._parameters):
            raise ShoalError("Every rank must build the same model under zero.Init.")
        for parameter, entry in zip(self._parameters, entries, strict=True):
            if isinstance(entry, str):
                flat = torch.from_file(entry, False, parameter.numel(), dtype=parameter.dtype)
                parameter.data = flat.view(parameter.shape)
            elif not self._writes:
                parameter.data = entry
        dist.all_gather_object(everyones, None)  # the files lose their names next

    def _placed(self, values: Tensor) -> Tensor:
        is_large = values.nbytes > _SMALL and values.is_contiguous() and values.is_cpu
        if not is_large or values.data_ptr() in self._files:
            return values
        if not self._writes:
            self._scratch = max(self._scratch, self._scratch.new_empty(values.nbytes), key=len)
            return self._scratch[: values.nbytes].view(values.dtype).view(values.shape)
        with open(path := f"{self._folder}/{len(self._files)}", "wb") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, values.nbytes)
            except OSError as error:
                raise ShoalError(f"zero.Init needs room in {path}; set TMPDIR: {error}") from None
        mapped = torch.from_file(path, True, values.numel(), dtype=values.dtype)
        self._files[mapped.data_ptr()] = path, mapped
        return mapped.view(values.shape).copy_(values)


@contextmanager
def Init(
    *_: Any, enabled: bool = True, dtype: torch.dtype | None = None, **__: Any
) -> Iterator[None]:
    """Constructors run as always, but each host keeps one copy of the weights, in files."""
    if not enabled:
        yield
        return
    init_distributed()
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        builder = _Builder(folder, dtype)
        with (
            modules.register_module_parameter_registration_hook(builder.take),
            modules.register_module_module_registration_hook(builder.take),
        ):
            yield
        builder.finish()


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
                built = [each for each in parameters if _BUILDING in vars(each)]
                stack.enter_context(_before_an_engine(built, modifier_rank))
            elif modifier_rank is None:
                stack.enter_context(engine.present(parameters))
            else:
                stack.enter_context(engine.gathered(parameters, editor=modifier_rank))
        yield


@contextmanager
def _before_an_engine(parameters: list[nn.Parameter], editor: int | None) -> Iterator[None]:
    building = [each for each in parameters if vars(each)[_BUILDING]]
    scratch = {each: each.data for each in building if get_local_rank()}
    for parameter in scratch:
        parameter.data = torch.empty_like(parameter)
    _broadcast(building, 0)
    yield
    if editor is not None:
        _broadcast(parameters, editor)
    for parameter, values in scratch.items():
        parameter.data = values


def _broadcast(parameters: list[nn.Parameter], source: int) -> None:
    device = "cpu" if parameters and "gloo" in dist.get_backend_config() else choose_device("auto")
    for parameter in parameters:
        dist.broadcast(values := parameter.data.to(device, copy=True).contiguous(), source)
        if not torch.equal(values := values.to(parameter.device), parameter):  # a write copies
            parameter.data.copy_(values)
