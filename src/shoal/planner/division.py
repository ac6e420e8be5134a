"""How the engine's own code would divide the model, for one pipeline and one tensor size."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.config import Config
from shoal.errors import CutError
from shoal.pipeline.cut import Cut, cut_model
from shoal.pipeline.schedules import Schedule, Work, timeline
from shoal.planner.trace import LARGEST, SAVED, SPLIT, WHOLE, Trace
from shoal.structure import ROOT, Record
from shoal.tensor.splitting import Splitting
from shoal.zero.unit import Unit, make_units

_TIMED_ROUNDS = 4  # micro-batches for each stage, after which a schedule only repeats itself


class Held:
    """By pipeline rank, before ZeRO shards it. What is not bytes counts elements."""

    def __init__(self, units: list[Unit], ranks: int) -> None:
        self.weight_bytes, self.master_bytes, self.own_master_bytes = np.zeros((3, ranks))
        self.trained, self.trained_bytes, self.tied, self.tensors = np.zeros((4, ranks))
        by_block = np.zeros((2, max(unit.block for unit in units) + 2, ranks))
        for unit in units:
            holders, trains = list(unit.holders), unit.slots[0].record.parameter.requires_grad
            weights, masters = (unit.numel * e.itemsize for e in (unit.dtype, unit.master_dtype))
            self.weight_bytes[holders] += weights
            self.master_bytes[holders] += masters
            self.own_master_bytes[holders] += masters * (unit.master_dtype != unit.dtype)
            self.trained[holders] += unit.numel * trains
            self.trained_bytes[holders] += weights * trains
            self.tied[holders] += unit.numel * trains * (len(holders) > 1)
            self.tensors[holders] += len(unit.slots)
            by_block[:, unit.block, holders] += [[weights], [unit.numel * trains]]
        self.root_bytes, self.root_trained = by_block[:, ROOT]
        self.block_bytes, self.block_trained = by_block[:, ROOT + 1 :].max(1)  # of the largest


@dataclass(frozen=True)
class Division:
    cut: Cut
    held: Held
    # By stage, in `trace`'s columns, for one rank of the tensor group:
    blocks: np.ndarray
    others: np.ndarray
    boundaries: np.ndarray  # the bytes of its blocks' inputs
    largest_block: np.ndarray  # the most that one of them saves
    sent: np.ndarray  # the bytes that it receives


def _first_rank(stages: int, width: int, device: str) -> Any:
    """All that laying out asks of a mesh."""
    sizes = {"pipeline": stages, "tensor": width, "shards": 1}
    groups = {name: SimpleNamespace(rank=0, size=size) for name, size in sizes.items()}
    return SimpleNamespace(device=torch.device(device), **groups)


def split(model: nn.Module, records: list[Record], config: Config) -> None:
    """Note on the records how a tensor group splits them, or raise as the engine would."""
    for record in records:
        record.split, record.part = None, record
    Splitting(model, records, _first_rank(1, config.tensor, "cpu"), config)


def cut(
    model: nn.Module, records: list[Record], config: Config, trace: Trace
) -> tuple[Cut, list[int]]:
    """Also the stage of each of the trace's parts."""
    for record in records:
        record.holders = (0,)
    found, stages = cut_model(model, records, config), [0]
    for part in trace.parts[1:]:
        layers = (found.layer_of.get(each) for each in part.module.modules())
        stages.append(next((layer.stage for layer in layers if layer), stages[-1]))
    has_two_stacks = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if config.pipeline > 1 and (stages != sorted(stages) or has_two_stacks):
        raise CutError("The model's layers do not run once each, in order.")
    return found, stages


def divide(
    records: list[Record], found: Cut, stages: list[int], trace: Trace, width: int
) -> Division:
    ranks = max(found.homes) + 1
    trained = {record for record in records if record.parameter.requires_grad}
    held = Held(make_units(records, trained, (), _first_rank(ranks, width, "cpu")), ranks)

    count = len(found.homes)
    sums, (boundaries, largest_block, sent) = np.zeros((2, count, 8)), np.zeros((3, count))
    for part, stage in zip(trace.parts, stages, strict=True):
        whole, divided = part.counts[WHOLE], part.counts[SPLIT] / width
        counts, total = whole + divided, sums[int(part.is_block), stage]
        largest = max(total[LARGEST], whole[LARGEST], divided[LARGEST])
        total += counts
        total[LARGEST] = largest
        sent[stage] = sent[stage] or part.boundary * (stage > 0)
        if part.is_block:
            boundaries[stage] += part.boundary
            largest_block[stage] = max(largest_block[stage], counts[SAVED])
    return Division(found, held, sums[1], sums[0], boundaries, largest_block, sent)


@cache
def in_flight(
    schedule: Schedule, homes: tuple[int, ...], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For moments that may be a peak: the micro-batches that each stage holds, and the rank."""
    moments, ranks = list[tuple[int, ...]](), []
    for rank in range(max(homes) + 1):
        held, seen = [0] * len(homes), set()
        for work, stage, _ in schedule.actions(rank, homes, min(count, 2 * len(homes))):
            if work is Work.FORWARD:
                held[stage] += 1
                seen.add(tuple(held))
            elif work is (Work.WEIGHTS if schedule.defers else Work.BACKWARD):
                held[stage] -= 1
        moments += seen
        ranks += [rank] * len(seen)
    return np.array(moments), np.array(ranks)


@cache
def stretch(
    schedule: Schedule, homes: tuple[int, ...], count: int, costs: tuple[float, ...]
) -> float:
    """A step's length over its busiest rank's work, given each stage's share of the work."""
    shares = {Work.FORWARD: 1, Work.BACKWARD: 2 - schedule.defers, Work.WEIGHTS: 1}
    timed = min(count, max(_TIMED_ROUNDS, len(homes)))

    def duration(action: Any) -> float:
        return costs[action.stage] * shares[action.work] / 3

    lists = [schedule.actions(rank, homes, timed) for rank in range(max(homes) + 1)]
    starts = timeline(lists, duration)
    end = max(starts[each[-1]] + duration(each[-1]) for each in lists)
    busiest = np.bincount(homes, costs).max()
    return 1 + (end - timed * busiest) / (count * busiest)
