"""The model with all of its true values in place: to copy out, to lend, or to hand back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shoal.comm.mesh import Mesh
from shoal.comm.roll import agreed
from shoal.errors import MismatchError, ShoalError
from shoal.structure import persistent_buffers
from shoal.zero.fill import replace_data, share_buffers, swapping
from shoal.zero.parameter import Custody, hold, let_go
from shoal.zero.unit import Slot, point_at


@contextmanager
def _ordinary(custody: Custody, slots: list[Slot], device: torch.device) -> Iterator[list[Tensor]]:
    weights = custody.weights
    weights.release_all()
    values = [weights.read(slot).to(device) for slot in slots]
    for slot, flat in zip(slots, values, strict=True):
        let_go(slot)
        point_at(slot.record.parameter, slot.record.shaped(flat))
    weights.lent.update(slots)
    try:
        yield values
    finally:
        weights.lent.difference_update(slots)
        for slot in slots:
            slot.record.parameter.grad = None
            weights.attach(slot)
            hold(slot, custody)


def full_state_dict(model: nn.Module, custody: Custody) -> dict[str, Tensor]:
    """On the CPU, since a sharded model may not fit on one device. Ties share one tensor."""
    if custody.weights.all_lent:
        return copy.deepcopy({name: _on_cpu(value) for name, value in model.state_dict().items()})
    with _ordinary(custody, custody.weights.slots, torch.device("cpu")) as values:
        state = model.state_dict()
    fresh = {flat.untyped_storage().data_ptr() for flat in values}
    for name, value in state.items():
        if isinstance(value, Tensor):  # `.data`, or it would share its parameter's version counter
            is_fresh = value.untyped_storage().data_ptr() in fresh
            state[name] = value.data if is_fresh else value.to("cpu", copy=True)
    return state


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


@contextmanager
def lend(
    model: nn.Module, custody: Custody, mesh: Mesh, slots: list[Slot], only: int | None
) -> Iterator[None]:
    """Afterwards all take the edits of rank `only`, or of the first rank that made any."""
    slots = sorted(set(slots), key=lambda slot: slot.index)
    if len(set(mesh.roll.share_json(hash(tuple(slot.index for slot in slots))))) > 1:
        raise agreed(MismatchError("The ranks gave gathered() different parameters."))
    if only not in (None, *range(mesh.size)):
        raise ShoalError(f"The editor must be one of the {mesh.size} ranks, not {only!r}.")
    with _ordinary(custody, slots, mesh.device) as values:
        before = _marks(model, slots)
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
        marks = _marks(model, slots) if only in (None, mesh.rank) else before
        edits = mesh.roll.share(bytes(now != then for now, then in zip(marks, before, strict=True)))
        *editors, of_buffers = (bytes(column).find(1) for column in zip(*edits, strict=True))
        for slot, flat, editor in zip(slots, values, editors, strict=True):
            if editor >= 0:
                custody.weights.write(slot, flat, editor)
        if of_buffers >= 0:
            share_buffers(persistent_buffers(model), mesh, of_buffers)
        custody.weights.changed()


def _marks(model: nn.Module, slots: list[Slot]) -> list[object]:
    """One for each parameter, and one for all buffers. Version counters would miss `.data`."""
    buffers = [_digest(buffer) for buffer in persistent_buffers(model)]
    return [*(_digest(slot.record.parameter) for slot in slots), buffers]


def _digest(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(flat.numpy().data)


def hand_back(model: nn.Module, custody: Custody, keep_values: bool) -> None:
    """Return each parameter to the dtype and device that it came with."""
    weights = custody.weights
    weights.release_all()
    with swapping(model):
        for slot in weights.slots:
            record = slot.record
            data = torch.empty_strided(
                record.shape, record.stride, dtype=record.dtype, device="meta"
            )
            if keep_values:
                data = record.shaped(weights.read(slot).to(record.device, record.dtype))
            let_go(slot)
            replace_data(record.parameter, data)
