"""The optimizers' part of a checkpoint: their groups, and their state by parameter name."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.checkpoint.reader import Checkpoint, Copy
from shoal.checkpoint.snapshot import Snapshot
from shoal.errors import CheckpointError, listing
from shoal.structure import plain_name
from shoal.zero.classes import is_elementwise
from shoal.zero.counts import with_inner
from shoal.zero.optimizers import Optimizers
from shoal.zero.unit import Slot

# How this process runs an optimizer, rather than where the run stands.
_LOCAL_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
_REMEDY = "To load the weights alone, pass weights_only=True."


def _holders(optimizers: Optimizers) -> list[tuple[Optimizer, bool]]:
    """Each optimizer and any that it wraps, with whether it steps on slices."""
    return [
        (each, each in optimizers.all and is_elementwise(each))
        for each in with_inner(optimizers.all)
    ]


def _names(group: dict[str, Any]) -> list[str]:
    return sorted(plain_name(piece._slot.record.name) for piece in group["params"])


def group_members(optimizers: Optimizers) -> list[dict[str, bool]]:
    """For each group, its parameters' names in order, with whether each is trained."""
    groups = (group for optimizer in optimizers.all for group in optimizer.param_groups)
    records = ([piece._slot.record for piece in group["params"]] for group in groups)
    return [{plain_name(r.name): r.parameter.requires_grad for r in each} for each in records]


def save_optimizers(
    optimizers: Optimizers, snapshot: Snapshot, writes: Callable[[Slot], bool], with_groups: bool
) -> list[dict[str, Any]]:
    saved = []
    for index, (optimizer, sliced) in enumerate(_holders(optimizers)):
        state, groups, path = {}, [], f"optimizer/{index}"
        for slot, piece in optimizers.pieces.items():
            if writes(slot) and optimizers.steps_on(slot) and optimizer.state.get(piece):
                name = plain_name(slot.record.name)
                store = partial(_add_slice, snapshot, slot) if sliced else None
                state[name] = snapshot.encode(optimizer.state[piece], f"{path}/{name}", store)
        for number, group in enumerate(optimizer.param_groups if with_groups else ()):
            options = {}
            for key in group.keys() - _LOCAL_OPTIONS:
                with suppress(CheckpointError):  # a function, say: the script sets it again
                    options[key] = snapshot.encode(group[key], f"{path}/{number}/{key}")
            groups.append({"options": dict(sorted(options.items())), "parameters": _names(group)})
        counts = {k: v for k, v in vars(optimizer).items() if type(v) in (int, float, bool)}
        counts.pop("_opt_called", None)
        kind = type(optimizer).__name__
        saved.append(
            {
                "class": kind,
                "groups": groups,
                "attributes": snapshot.encode(counts, path),
                "state": state,
            }
        )
    return saved


def _add_slice(snapshot: Snapshot, slot: Slot, name: str, values: Tensor) -> None:
    snapshot.add(name, (values.dtype, slot.record.shape), slot.boxes(values))


def plan_optimizers(optimizers: Optimizers, checkpoint: Checkpoint) -> Callable[[], None]:
    """Check and verify everything now, and return the function that changes the optimizers."""
    holders, saved = _holders(optimizers), checkpoint.manifest["optimizers"]
    ours, theirs = [type(each).__name__ for each, _ in holders], [each["class"] for each in saved]
    imported = "imported_from" in checkpoint.manifest
    if ours != theirs and not (imported and len(ours) == 1 and ours[0] in saved[0]["suits"]):
        raise CheckpointError(
            f"{checkpoint.directory} was trained by {theirs}, not {ours}. {_REMEDY}"
        )
    copies: list[Copy] = []
    updates: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
    for (optimizer, sliced), entry in zip(holders, saved, strict=True):
        groups = _matching_groups(optimizer, entry["groups"], imported)
        states = {}
        for slot, piece in optimizers.pieces.items():
            state = entry["state"].get(plain_name(slot.record.name))
            if state and optimizers.steps_on(slot):
                old = optimizer.state.get(piece, {})
                fetch = partial(_fetch, optimizers, checkpoint, slot, sliced, old, copies)
                states[piece] = _placed(
                    checkpoint.decode(state, fetch), optimizer, optimizers.on_device
                )
        updates += [
            (optimizer.state, states),
            (vars(optimizer), checkpoint.decode(entry["attributes"])),
        ]
        for group, stored in zip(groups, entry["groups"], strict=True):
            options = checkpoint.decode(stored["options"])
            # A rate that is a tensor keeps its device, and its place in a captured graph.
            held = [k for k in options if torch.is_tensor(group.get(k)) and not group[k].dim()]
            copies += [(group[key], torch.as_tensor(options.pop(key))) for key in held]
            updates.append((group, options))

    def apply() -> None:
        for destination, values in copies:
            destination.copy_(values)
        for optimizer, _ in holders:
            optimizer.state.clear()
        for target, values_by_key in updates:
            target.update(values_by_key)

    return apply


def _matching_groups(
    optimizer: Optimizer, saved: list[dict[str, Any]], imported: bool
) -> list[dict[str, Any]]:
    """DeepSpeed drops frozen parameters from its groups, and then the empty groups."""
    kind, groups = type(optimizer).__name__, optimizer.param_groups
    listed = {name for group in saved for name in group["parameters"]}

    def members(group: dict[str, Any]) -> set[str]:
        records = [piece._slot.record for piece in group["params"]]
        frozen = {plain_name(each.name) for each in records if not each.parameter.requires_grad}
        return set(_names(group)) - (frozen - listed if imported else set())

    groups = [group for group in groups if members(group) or not imported]
    if len(groups) != len(saved):
        raise CheckpointError(f"{kind} had {len(saved)} groups, and has {len(groups)}. {_REMEDY}")
    for index, (group, stored) in enumerate(zip(groups, saved, strict=True)):
        if moved := sorted(members(group) ^ set(stored["parameters"])):
            raise CheckpointError(f"{kind}'s group {index} differs in {listing(moved)}. {_REMEDY}")
    return groups


def _fetch(
    optimizers: Optimizers,
    checkpoint: Checkpoint,
    slot: Slot,
    sliced: bool,
    old: dict[str, Any],
    copies: list[Copy],
    name: str,
) -> Tensor:
    """Into the tensor that is there already, if it fits, so that a load needs no second copy."""
    (dtype, shape), values = checkpoint.form(name), old.get(name.split("/", 3)[3])
    shape = (slot.own_numel,) if sliced else shape
    if not (isinstance(values, Tensor) and (values.dtype, values.shape) == (dtype, shape)):
        values = optimizers.new_state(math.prod(shape), dtype)
        values = slot.record.shaped(values) if shape == slot.record.shape else values.view(shape)
    for start, box in slot.boxes(values) if sliced else [([0] * len(shape), values)]:
        copies += checkpoint.copies(name, start, box)
    return values


def _placed(
    state: dict[str, Any], optimizer: Optimizer, move: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """As in torch, a step count stays on the host unless a fused kernel reads it."""
    fused = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    on_host = () if fused else ("step", "mu_product")
    return {
        key: move(value) if isinstance(value, Tensor) and key not in on_host else value
        for key, value in state.items()
    }
