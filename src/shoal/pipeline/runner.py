"""Deals the micro-batches of a step, or of an evaluation, into rounds that all ranks agree on."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import islice, repeat
from typing import Any

import torch
from torch import nn

from shoal.comm.mesh import Mesh
from shoal.comm.roll import agreed
from shoal.data.batches import fingerprint, map_columns, marking_last
from shoal.data.random_state import borrowed_generators
from shoal.errors import MismatchError
from shoal.pipeline.cut import Cut
from shoal.pipeline.round import Crew, Learner, Round
from shoal.pipeline.stage import Stages
from shoal.structure import Record

BatchFunction = Callable[[Any, Any], Any]  # of the model and a micro-batch

_LONGEST_ROUND = 256  # micro-batches, all of which are in memory at once
_EVALUATED_AT_ONCE = 4  # micro-batches for each stage, which keeps the bubble small


class Runner:
    def __init__(
        self,
        model: nn.Module,
        records: list[Record],
        cut: Cut,
        mesh: Mesh,
        call: Callable[[BatchFunction, Any], Any],
        learner: Learner,
        keep_weights: Callable[[bool], None],
    ) -> None:
        self._mesh, self._call = mesh, call
        stages = post = None
        if mesh.pipeline.size > 1:
            stages = Stages(model, records, cut, mesh.pipeline.rank, mesh.device)
            post = mesh.post()
        self.post = post
        self._crew = Crew(cut, mesh, learner, keep_weights, stages, post)

    def train(self, micro_batches: Iterator[Any], loss_fn: BatchFunction) -> None:
        for _ in self._run(micro_batches, loss_fn, _LONGEST_ROUND, self._seed(), training=True):
            pass

    def evaluate(
        self, micro_batches: Iterator[Any], metric_fn: BatchFunction
    ) -> Iterator[tuple[int, Any, Any]]:
        """Where the last stage is: each micro-batch's number, itself, and the result for it."""
        size, done = _EVALUATED_AT_ONCE * len(self._crew.cut.homes), 0
        with borrowed_generators(self._mesh.device):  # training goes on as if this never ran
            seed = self._seed()
        for batches, results in self._run(micro_batches, metric_fn, size, seed, training=False):
            yield from ((done + index, batches[index], each) for index, each in results.items())
            done += len(batches)

    def _seed(self) -> int:
        return int(torch.randint(1 << 62, (), device="cpu")) if self._crew.stages else 0

    def _run(
        self, stream: Iterator[Any], function: BatchFunction, size: int, seed: int, training: bool
    ) -> Iterator[tuple[list[Any], dict[int, Any]]]:
        crew, mesh = self._crew, self._mesh
        if not (crew.stages and crew.post):  # nothing overlaps, so one at a time is enough
            plain = partial(self._call, function)
            for batch, last in marking_last(stream) if training else zip(stream, repeat(False)):
                yield [batch], Round(crew, plain, [batch], 1, last, seed, training).run()
            return
        # An iterator may fill one buffer again, and a function may change its batch in place.
        marked, more = marking_last(map(_copy, stream)), True

        def call(batch: Any) -> Any:
            return self._call(function, _copy(batch))

        while more:
            taken = list(islice(marked, size))
            batches, more = [batch for batch, _ in taken], bool(taken) and not taken[-1][1]
            with borrowed_generators(mesh.device):
                if batches:
                    crew.stages.survey(function, partial(call, batches[0]))
                count, more, seed = self._agree(batches, more, seed)
                with crew.stages.installed(), mesh.roll.within(mesh.section):
                    results = Round(crew, call, batches, count, not more, seed, training).run()
            mesh.roll.meet("the end of a schedule")
            crew.post.settle()
            yield batches, results
            seed = hash((seed, count))

    def _agree(self, batches: list[Any], more: bool, seed: int) -> tuple[int, bool, int]:
        """The most micro-batches that any rank has, whether any has more, and the seed to use."""
        mesh = self._mesh
        mesh.roll.meet("the start of a schedule")
        reports = mesh.roll.share_json([len(batches), more, seed, fingerprint(batches)])
        counts, mores, seeds, prints = zip(*reports, strict=True)
        for first, *others in mesh.data_twins:
            if differing := [rank for rank in others if prints[rank] != prints[first]]:
                raise agreed(
                    MismatchError(
                        f"Ranks {first} and {differing[0]} have one data_rank, but passed "
                        "different batches. Divide the data, and seed its random changes, by "
                        "engine.data_rank."
                    )
                )
        return max(counts), any(mores), seeds[mesh.data_twins[mesh.data_rank][0]]


def _copy(batch: Any) -> Any:
    return map_columns(lambda each: each.clone() if torch.is_tensor(each) else copy(each), batch)
