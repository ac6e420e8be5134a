"""Runs one rank's action list. Plain accumulation is a pipeline of one stage.

A rank that fails goes on through its list, and passes the failure on in place of each letter. So
no rank is left waiting and no letter is left over, and all then hear the cause.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from shoal.comm.mesh import Mesh
from shoal.comm.post import Letter, Post
from shoal.data.batches import weigher
from shoal.errors import PeerError
from shoal.pipeline.cut import Cut
from shoal.pipeline.schedules import Action, Work
from shoal.pipeline.stage import Handover, Stages

_FAILED = Letter("failed", [])


class Learner(Protocol):
    def count(self, loss: Tensor, weight: float) -> Tensor:
        """Take note of a loss, and return what backward starts from."""

    def backward(
        self,
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        weight: float,
        *,
        last: bool,
        again: bool,
        defer: bool,
    ) -> Callable[[], None]:
        """Returns the work on the weights' gradients, if that was to be deferred."""


@dataclass(frozen=True)
class Crew:
    """What all the rounds of an engine work with. One stage needs no `stages` and no `post`."""

    cut: Cut
    mesh: Mesh
    learner: Learner
    keep_weights: Callable[[bool], None]
    stages: Stages | None
    post: Post | None


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    weight: float = 0.0  # only the last stage knows it before backward


@dataclass
class Round:
    """One schedule for `count` micro-batches, of which this rank may have fewer."""

    crew: Crew
    call: Callable[[Any], Any]
    batches: list[Any]
    count: int
    ends_step: bool
    seed: int
    training: bool

    def run(self) -> dict[int, Any]:
        """In evaluation, returns the last stage's result for each micro-batch."""
        crew, schedule = self.crew, self.crew.cut.schedule
        self._results: dict[int, Any] = {}
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._deferred: dict[tuple[int, int], Callable[[], None]] = {}
        self._stopped = False
        self._failure: Exception | None = None
        actions = schedule.actions(crew.mesh.pipeline.rank, crew.cut.homes, self.count)
        actions = [each for each in actions if self.training or each.work is Work.FORWARD]
        mine = {each for each in actions if each.micro_batch < len(self.batches)}
        if crew.post:
            senders = (self._neighbour(each, -1) for each in mine)
            crew.post.expect(Counter(crew.cut.homes[s.stage] for s in senders if s))
        for action in actions:
            if schedule.keeps_stage_whole:
                crew.keep_weights(True)
            if action in mine:
                self._act(action)
            # No rank may wait for a letter while another of its stage waits for it in an exchange.
            self._keep_step()
            if schedule.keeps_stage_whole and action.micro_batch == self.count - 1:
                crew.keep_weights(False)
        if self._failure:
            self._graphs, self._deferred = {}, {}
            raise self._failure
        return self._results

    def _keep_step(self) -> None:
        """The rest of a tensor group may be in an exchange that this rank has failed to reach."""
        mesh = self.crew.mesh
        try:
            mesh.roll.keep_step(patient=not self._failure or mesh.tensor.size == 1)
        except PeerError:
            if self._failure:
                raise self._failure from None
            raise

    def _act(self, action: Action) -> None:
        post, homes = self.crew.post, self.crew.cut.homes
        letter, reply = None, _FAILED
        if post and (sender := self._neighbour(action, -1)):
            letter = post.receive(homes[sender.stage], repr(action))
            self._stopped |= letter.note == _FAILED.note
        try:
            if self._stopped:
                pass
            elif action.work is Work.FORWARD:
                reply = self._forward(action, letter)
            elif action.work is Work.BACKWARD:
                reply = self._backward(action, letter)
            else:
                self._deferred.pop(action[1:])()
        except PeerError:
            raise
        except Exception as error:
            self._stopped, self._failure = True, error
        if post and (receiver := self._neighbour(action, 1)):
            post.send(homes[receiver.stage], repr(receiver), reply)

    def _neighbour(self, action: Action, direction: int) -> Action | None:
        """The same work on the stage that comes after this one (1) or before it (-1)."""
        stage = action.stage + (direction if action.work is Work.FORWARD else -direction)
        exists = action.work is not Work.WEIGHTS and 0 <= stage < len(self.crew.cut.homes)
        return action._replace(stage=stage) if exists else None

    def _forward(self, action: Action, letter: Letter | None) -> Letter:
        stages, batch = self.crew.stages, self.batches[action.micro_batch]
        given = Handover.from_letter(letter) if letter else Handover()
        inputs, call = list(given.values.values()), partial(self.call, batch)
        weigh = weigher(batch)
        seed = hash((self.seed, action.micro_batch))
        result = stages.forward(action.stage, call, given, seed) if stages else call()
        if isinstance(result, Handover):
            if self.training:
                self._graphs[action[1:]] = _Graph(inputs, list(result.values.values()))
            return result.to_letter()
        if self.training:
            loss, weight = weigh(result)
            outputs = [self.crew.learner.count(loss, weight)]
            self._graphs[action[1:]] = _Graph(inputs, outputs, weight)
        else:
            self._results[action.micro_batch] = result
        return Letter(None, [])

    def _backward(self, action: Action, letter: Letter | None) -> Letter:
        inputs, outputs, weight = self._graphs.pop(action[1:])
        gradients: Sequence[Tensor | None] = [None]
        if letter:
            weight, places = letter.note
            outputs, gradients = [outputs[place] for place in places], letter.tensors
        schedule, final = self.crew.cut.schedule, action.micro_batch == self.count - 1
        rest = self.crew.learner.backward(
            outputs,
            gradients,
            weight,
            last=final and self.ends_step,
            again=schedule.keeps_stage_whole and not final,
            defer=schedule.defers,
        )
        if schedule.defers:
            self._deferred[action[1:]] = rest
        found = {place: each.grad for place, each in enumerate(inputs) if each.grad is not None}
        return Letter([weight, list(found)], list(found.values()))
