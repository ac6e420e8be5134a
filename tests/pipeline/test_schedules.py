import itertools
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from scripts.draw_schedules import pictures
from shoal.pipeline.cut import balance
from shoal.pipeline.schedules import SCHEDULES, Action, Work, timeline


def stated(name, ranks, stages, count):
    """As the docs have them: the idle time in forward passes of a stage, and the activations."""
    late = 3 * (stages - 1) * max(ranks - count, 0)
    group = -(-count // max(count // ranks, 1))
    return {
        "gpipe": (3 * (ranks - 1), count),
        "1f1b": (3 * (ranks - 1), min(count, ranks)),
        "interleaved": (3 * (ranks - 1) + late, min(stages * count, (stages - 1) * group + ranks)),
        "breadth-first": (3 * (ranks - 1) + late, stages * count),
        "zb-v": (max(ranks - 1, 2 * (2 * ranks - 1 - count)), 2 * min(count, ranks)),
    }[name]


@pytest.mark.parametrize("name", SCHEDULES)
@settings(max_examples=25)
@given(ranks=st.integers(1, 64), count=st.integers(1, 40), per_rank=st.integers(2, 3))
@example(ranks=64, count=129, per_rank=2)
@example(ranks=64, count=1, per_rank=3)
def test_no_deadlock_and_the_stated_bubble_and_activations(name, ranks, count, per_rank):
    schedule = SCHEDULES[name]
    per_rank = per_rank if schedule.takes_more else schedule.stages_per_rank
    homes = schedule.homes(ranks, ranks * per_rank)
    lists = [schedule.actions(rank, homes, count) for rank in range(ranks)]
    works = list(Work)[: 2 + schedule.defers]
    for rank, actions in enumerate(lists):
        for work, stage in itertools.product(works, range(rank, len(homes))):
            if homes[stage] == rank:  # each once, and in order, which the runner relies on
                numbers = [each.micro_batch for each in actions if each[:2] == (work, stage)]
                assert numbers == list(range(count))

    def duration(action):
        return 1 + (action.work is Work.BACKWARD and not schedule.defers)

    starts = timeline(lists, duration)
    assert len(starts) == sum(map(len, lists)) == len(works) * len(homes) * count
    idle = max(start + duration(each) for each, start in starts.items()) - 3 * per_rank * count
    changes = [[(a.work is Work.FORWARD) - (a.work is works[-1]) for a in each] for each in lists]
    held = max(max(itertools.accumulate(each)) for each in changes)
    assert (idle, held) == stated(name, ranks, per_rank, count)


def test_the_timeline_shows_a_deadlock():
    forward, backward = ([Action(work, stage, 0) for stage in (0, 1)] for work in list(Work)[:2])
    assert not timeline([[backward[0], forward[0]], [forward[1], backward[1]]], lambda _: 1)


def test_the_docs_show_todays_schedules():
    assert pictures() in (Path(__file__).parents[2] / "docs" / "pipelines.md").read_text()


@given(st.lists(st.integers(1, 20), min_size=4, max_size=9), st.integers(2, 4))
def test_cuts_are_the_evenest_there_are(costs, stages):
    def unevenness(starts):
        bounds = itertools.pairwise([0, *starts, len(costs)])
        return sum(sum(costs[start:stop]) ** 2 for start, stop in bounds)

    starts = balance(costs, range(stages))
    candidates = list(itertools.combinations(range(1, len(costs)), stages - 1))
    assert tuple(starts) in candidates and unevenness(starts) == min(map(unevenness, candidates))


def test_a_light_stage_makes_up_for_a_heavy_one():
    assert balance([1, 1, 1, 1, 1, 1, 4], [0, 1, 1, 0]) in ([1, 3, 6], [1, 4, 6])
