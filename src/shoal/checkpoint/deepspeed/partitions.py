"""Where each parameter's master and optimizer state lie in DeepSpeed's flat partitions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Runs = list[Tensor]  # flat stretches, which are a tensor's elements when joined
Shapes = list[dict[str, Sequence[int]]]  # for each group, in the order of its flat buffer
MASTER = ""  # beside the keys of the optimizer's state


@dataclass
class Trained:
    """For each name, its master and state: `Runs` for a tensor like it, or else a count."""

    options: list[dict[str, Any]]  # of each group
    values: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


def stretch(runs: Runs, start: int, length: int) -> Runs:
    found = []
    for run in runs:
        found.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return found


def _columns(masters: list[Tensor] | None, states: list[dict[str, Any]]) -> dict[str, Any]:
    """One flat buffer's master and state, each over the ranks."""
    columns: dict[str, Any] = {MASTER: masters} if masters else {}
    for key, value in states[0].items():
        is_flat = isinstance(value, Tensor) and key != "step"
        columns[key] = [each[key].reshape(-1) for each in states] if is_flat else value
    return columns


def _cut(columns: dict[str, Any], start: int, length: int) -> dict[str, Any]:
    return {k: stretch(v, start, length) if isinstance(v, list) else v for k, v in columns.items()}


def _sizes(shapes: dict[str, Sequence[int]]) -> Iterator[tuple[str, int]]:
    return ((name, math.prod(shape)) for name, shape in shapes.items())


def _state(optimizer: Any, index: int) -> dict[str, Any]:
    """A list, with no groups, is what `elastic_checkpoint` saves."""
    return optimizer[index] if isinstance(optimizer, list) else optimizer["state"].get(index, {})


def joined_groups(ranks: list[dict[str, Any]], shapes: Shapes) -> Trained:
    """Stages 1 and 2, and a flat stage 0: a group is its partitions, end to end."""
    inner = [each.get("base_optimizer_state") or each["optimizer_state_dict"] for each in ranks]
    masters = [e.get("single_partition_of_fp32_groups") or e["fp32_groups_flat"] for e in ranks]
    elastic = isinstance(inner[0], list)
    trained = Trained([{}] * len(shapes) if elastic else inner[0]["param_groups"])
    for index, group in enumerate(shapes):
        columns = _columns([each[index] for each in masters], [_state(e, index) for e in inner])
        if elastic:
            columns["step"] = ranks[0].get("base_optimizer_state_step")
        paddings, start = ranks[0].get("param_alignment_paddings"), 0
        for number, (name, size) in enumerate(_sizes(group)):
            trained.values[name] = _cut(columns, start, size)
            start += size + (paddings[index][number] if paddings else 0)
    return trained


def dealt_parameters(ranks: list[dict[str, Any]], shapes: Shapes) -> Trained:
    """Stage 3: each rank has an equal piece of each parameter, and a buffer for each sub-group."""
    trained = Trained(ranks[0]["optimizer_state_dict"]["param_groups"])
    sizes = (pair for group in shapes for pair in _sizes(group))
    for index, flat in enumerate(ranks[0]["fp32_flat_groups"]):
        masters = [each["fp32_flat_groups"][index] for each in ranks]
        columns = _columns(masters, [_state(each["optimizer_state_dict"], index) for each in ranks])
        start = 0
        while start < len(flat):
            name, size = next(sizes)
            end = start + math.ceil(size / len(ranks))
            pieces = {
                key: [run[start:end] for run in value] if isinstance(value, list) else value
                for key, value in columns.items()
            }
            trained.values[name], start = _cut(pieces, 0, size), end
    return trained


def whole_tensors(saved: dict[str, Any], shapes: Shapes) -> Trained:
    """Stage 0: torch's own state dict, beside masters if the model has 16 bits."""
    inner = saved.get("optimizer_state_dict", saved)
    trained = Trained(inner["param_groups"])
    for index, (group, names) in enumerate(zip(inner["param_groups"], shapes, strict=True)):
        for number, (place, name) in enumerate(zip(group["params"], names, strict=True)):
            master = saved["fp32_groups"][index][number] if "fp32_groups" in saved else None
            masters = None if master is None else [torch.flatten(master.detach())]
            trained.values[name] = _columns(masters, [_state(inner, place)])
    return trained
