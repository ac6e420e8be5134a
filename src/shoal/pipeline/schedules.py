"""Schedules: for each rank, the order of its work on the micro-batches of a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise, zip_longest
from typing import NamedTuple

from shoal.geometry import even_bounds


class Work(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    WEIGHTS = "W"  # the weights' gradients, which a backward pass has put off


class Action(NamedTuple):
    work: Work
    stage: int
    micro_batch: int


Order = Callable[[int, int, Sequence[int], int], list[Action]]


def _passes(work: Work, stages: Sequence[int], groups: Sequence[int]) -> list[Action]:
    """Each group of micro-batches goes through all of these stages before the next one."""
    return [
        Action(work, stage, micro_batch)
        for group in pairwise(groups)
        for stage in stages
        for micro_batch in range(*group)
    ]


def _alternating(stages: Sequence[int], groups: Sequence[int], ahead: int) -> list[Action]:
    """`ahead` forward passes, then a forward and a backward one in turn."""
    forward = _passes(Work.FORWARD, stages, groups)
    pairs = zip_longest(forward[ahead:], _passes(Work.BACKWARD, stages[::-1], groups))
    return forward[:ahead] + [action for pair in pairs for action in pair if action]


def _all_forward_first(rank: int, ranks: int, stages: Sequence[int], count: int) -> list[Action]:
    return _alternating(stages, (0, count), count * len(stages))


def _one_by_one(rank: int, ranks: int, stages: Sequence[int], count: int) -> list[Action]:
    return _alternating(stages, (0, count), ranks - 1 - rank)


def _interleaved(rank: int, ranks: int, stages: Sequence[int], count: int) -> list[Action]:
    # A group smaller than the pipeline would come round to a rank later than it is needed.
    groups = even_bounds(count, max(count // ranks, 1))
    return _alternating(stages, groups, (len(stages) - 1) * groups[1] + ranks - 1 - rank)


def _zero_bubble(rank: int, ranks: int, stages: Sequence[int], count: int) -> list[Action]:
    """ZB-V (Qi and others, 2024). With few micro-batches, the places of the rest stay empty."""
    full = max(count, 2 * ranks - 1)
    # Capitals are for the rank's first stage, and small letters for its second.
    pattern = "F" * (2 * (ranks - rank) - 1) + "fF" * rank + "fbw" * (ranks - rank)
    pattern += "FBWfbw" * (full - 2 * ranks + rank + 1) + "BWfbw" * (ranks - rank - 1)
    pattern += "Bb" * rank + "BW" * (ranks - rank) + "w" * rank + "W" * rank
    numbers = {letter: iter(range(count)) for letter in "FBWfbw"}
    return [
        Action(Work(letter.upper()), stages[letter.islower()], number)
        for letter in pattern
        if (number := next(numbers[letter], None)) is not None
    ]


@dataclass(frozen=True)
class Schedule:
    order: Order
    stages_per_rank: int = 1
    takes_more: bool = False  # stages for each rank, if the user gives the cuts
    returns: bool = False  # the stages go down the ranks and come back up, as a V
    defers: bool = False  # the weights' gradients are actions of their own
    keeps_stage_whole: bool = False  # ZeRO exchanges once for all of a stage's micro-batches

    def homes(self, ranks: int, stages: int | None = None) -> list[int]:
        """The rank of each stage."""
        if self.returns:
            return [*range(ranks), *reversed(range(ranks))]
        return [stage % ranks for stage in range(stages or ranks * self.stages_per_rank)]

    def actions(self, rank: int, homes: Sequence[int], micro_batches: int) -> list[Action]:
        stages = [stage for stage, home in enumerate(homes) if home == rank]
        return self.order(rank, max(homes) + 1, stages, micro_batches) if micro_batches else []


SCHEDULES = {
    "gpipe": Schedule(_all_forward_first),
    "1f1b": Schedule(_one_by_one),
    "interleaved": Schedule(_interleaved, 2, takes_more=True),
    "breadth-first": Schedule(_all_forward_first, 2, takes_more=True, keeps_stage_whole=True),
    "zb-v": Schedule(_zero_bubble, 2, returns=True, defers=True),
}


def timeline(
    lists: Sequence[Sequence[Action]], duration: Callable[[Action], float]
) -> Mapping[Action, float]:
    """When each action starts, given every rank's list. Those in a deadlock are left out."""
    last_stage = max(action.stage for actions in lists for action in actions)
    starts: dict[Action, float] = {}
    waiting: dict[Action | None, list[tuple[Iterator[Action], Action, float]]] = {}
    ready = [(iter(actions[1:]), actions[0], 0.0) for actions in lists]
    while ready:
        rest, action, now = ready.pop()
        if (cause := _cause(action, last_stage)) and cause not in starts:
            waiting.setdefault(cause, []).append((rest, action, now))
            continue
        starts[action] = max(now, starts[cause] + duration(cause)) if cause else now
        ready += waiting.pop(action, [])
        if following := next(rest, None):
            ready.append((rest, following, starts[action] + duration(action)))
    return starts


def _cause(action: Action, last_stage: int) -> Action | None:
    work, stage, micro_batch = action
    if work is Work.FORWARD:
        return Action(work, stage - 1, micro_batch) if stage else None
    if work is Work.WEIGHTS:
        return Action(Work.BACKWARD, stage, micro_batch)
    if stage == last_stage:
        return Action(Work.FORWARD, stage, micro_batch)
    return Action(work, stage + 1, micro_batch)
