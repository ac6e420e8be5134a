"""The model with all of its true values in place: to copy out, to lend, or to hand back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shoal.comm.mesh import Mesh
from shoal.errors import ShoalError
from shoal.zero.fill import replace_data
from shoal.zero.parameter import Custody, hold, let_go


@contextmanager
def _ordinary(custody: Custody, device: torch.device) -> Iterator[list[Tensor]]:
    weights = custody.weights
    weights.release_all()
    values = [weights.read(slot).to(device) for slot in weights.slots]
    for slot, flat in zip(weights.slots, values, strict=True):
        let_go(slot)
        slot.point_at(slot.record.shaped(flat))
    custody.lent = True
    try:
        yield values
    finally:
        custody.lent = False
        for slot in weights.slots:
            slot.record.parameter.grad = None
            weights.attach(slot)
            hold(slot, custody)


def full_state_dict(model: nn.Module, custody: Custody) -> dict[str, Tensor]:
    """On the CPU, since a sharded model may not fit on one device. Ties share one tensor."""
    if custody.lent:
        return copy.deepcopy({name: _on_cpu(value) for name, value in model.state_dict().items()})
    with _ordinary(custody, torch.device("cpu")) as values:
        state = model.state_dict()
    fresh = {flat.untyped_storage().data_ptr() for flat in values}
    for name, value in state.items():
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() not in fresh:
            state[name] = value.to("cpu", copy=True)
    return state


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


@contextmanager
def lend(custody: Custody, mesh: Mesh) -> Iterator[None]:
    """An ordinary model inside. Afterwards all take the edits of the first rank that made any."""
    slots = custody.weights.slots
    with _ordinary(custody, mesh.device) as values:
        before = [_marks(slot.record.parameter) for slot in slots]
        with mesh.roll.together():
            yield
            for slot, flat in zip(slots, values, strict=True):
                parameter = slot.record.parameter
                if parameter.shape != slot.record.shape:
                    raise ShoalError(f"The shape of `{slot.record.name}` cannot change.")
                if (
                    parameter.data_ptr() != flat.data_ptr()
                    or parameter.stride() != slot.record.stride
                ):
                    slot.record.shaped(flat).copy_(parameter.detach().clone())
        mesh.roll.meet("the end of gathered")
        marks = (_marks(slot.record.parameter) for slot in slots)
        edits = mesh.roll.share(bytes(now != then for now, then in zip(marks, before, strict=True)))
        for slot, flat in zip(slots, values, strict=True):
            editors = [rank for rank, edited in enumerate(edits) if edited[slot.index]]
            if editors:
                custody.weights.write(slot, flat, editors[0])
        custody.weights.changed()


def _marks(parameter: Tensor) -> tuple[int, int]:
    """Writes through `.data` leave the version counter alone, so the values are hashed too."""
    flat = parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return parameter._version, xxhash.xxh3_64_intdigest(flat.numpy().data)


def hand_back(custody: Custody, keep_values: bool) -> None:
    """Return each parameter to the dtype and device that it came with."""
    weights = custody.weights
    weights.release_all()
    for slot in weights.slots:
        record = slot.record
        data = torch.empty_strided(record.shape, record.stride, dtype=record.dtype, device="meta")
        if keep_values:
            data = record.shaped(weights.read(slot).to(record.device, record.dtype))
        let_go(slot)
        replace_data(record.parameter, data)
