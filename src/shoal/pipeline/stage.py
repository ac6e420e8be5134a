"""One stage's part of a forward pass, made by running the model's own `forward`.

Earlier stages' layers are skipped: a transcript says what each returned, with values for the
tensors that are still needed. The first layer of a later stage ends the pass.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from shoal.comm.post import Letter
from shoal.data.batches import fingerprint
from shoal.data.random_state import seed_generators
from shoal.errors import CutError
from shoal.hooks import swapped
from shoal.pipeline.cut import Cut, Layer
from shoal.pipeline.payload import Payloads
from shoal.pipeline.survey import (
    Findings,
    Survey,
    forward_swaps,
    inner_source,
    parameter_source,
    parameter_swaps,
)
from shoal.pipeline.traced import Port, Source, Watcher, absent, sources_of
from shoal.state import Note, own_copy
from shoal.structure import Record

_DIFFERENT_PATHS = (
    "The stages took different paths through the model, at `{}`. Between layers, the path may "
    "depend only on the batch, layers' outputs and the global random generators."
)
_WRITTEN_LATER = "A pipeline cannot carry state from one micro-batch's end to the next one's start."
_NOT_SENT = (
    "The dry run did not use it there. Write a loss that changes its inputs during the run as a "
    "second function, which gets its own dry run."
)


@dataclass
class Handover:
    """What one stage gives the next."""

    calls: list[tuple[int, Any]] = field(default_factory=list)  # each layer's index and output
    values: dict[Port, Tensor] = field(default_factory=dict)
    inputs: int | None = None  # the fingerprint of the first layer's, in a function's first round

    def to_letter(self) -> Letter:
        ports = [(port, value.requires_grad) for port, value in self.values.items()]
        return Letter([self.calls, ports, self.inputs], list(self.values.values()))

    @classmethod
    def from_letter(cls, letter: Letter) -> "Handover":
        calls, ports, inputs = letter.note
        pairs = zip(ports, letter.tensors, strict=True)
        values = {tuple(port): each.requires_grad_(needs) for (port, needs), each in pairs}
        return cls(calls, values, inputs)


class _EndOfStage(Exception):
    pass


class Stages:
    """Runs this rank's stages."""

    def __init__(
        self, model: nn.Module, records: list[Record], cut: Cut, rank: int, device: torch.device
    ) -> None:
        self._model, self._records, self._cut = model, records, cut
        self._rank, self._device = rank, device
        self._payloads, self._watcher = Payloads(), Watcher()
        self._surveys: dict[object, Findings] = {}
        self._findings = Findings()
        self._pass: _Pass | None = None
        self._inside = self._is_new = False
        self._own_notes: dict[int, dict[Note, Any]] = {}
        self._stand_ins = {
            id(each.parameter): self._absent(
                each.shape, each.compute_dtype, parameter_source(each, cut)
            )
            for each in records
            if rank not in each.holders
        }

    def survey(self, function: Callable[..., Any], call: Callable[[], Any]) -> None:
        """Make the dry run of `call`, unless this function has had one on the model as it is."""
        modes = tuple((each.training, len(each._forward_hooks)) for each in self._model.modules())
        key = _identity(function), modes, torch.is_grad_enabled()
        if key not in self._surveys:
            survey = Survey(self._cut, self._payloads)
            with torch.compiler.set_stance("force_eager"):
                self._surveys[key] = survey.run(self._model, self._records, self._device, call)
            self._is_new = True
        self._findings = self._surveys[key]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Backward passes belong inside too, since they may run layers again."""
        swaps = parameter_swaps(self._model, self._stand_ins)
        swaps += forward_swaps(self._cut.layers, self._call)
        *earlier, _ = (stage for stage, home in enumerate(self._cut.homes) if home == self._rank)
        # Each stage repeats what is written between layers, so each needs a state of its own.
        self._own_notes = {
            stage: {
                note: own_copy(note.table.get(note.name))
                for note, first in self._findings.notes.items()
                if first <= stage and note.module not in self._cut.layer_of
            }
            for stage in earlier
        }
        with swapped(swaps), torch.compiler.set_stance("force_eager"):
            yield
        self._is_new = False

    @contextmanager
    def _with_notes(self, stage: int) -> Iterator[None]:
        """What only other stages write is absent, so that no old value passes for it."""
        own = self._own_notes.get(stage, {})
        swaps = [(note.table, note.name, value) for note, value in own.items() if value is not None]
        for note, first in self._findings.notes.items():
            layer, value = self._cut.layer_of.get(note.module), note.table.get(note.name)
            if (stage != first if layer else stage < first) and isinstance(
                value, Tensor | float | int | None
            ):
                source = inner_source(layer) if layer else Source(f"`{note.name}`", _WRITTEN_LATER)
                like = value if isinstance(value, Tensor) else torch.empty(())
                swaps.append((note.table, note.name, self._absent(like.shape, like.dtype, source)))
        with swapped(swaps):
            yield
            own.update({note: note.table.get(note.name) for note in own})

    def forward(self, stage: int, call: Callable[[], Any], given: Handover, seed: int) -> Any:
        """What `call` returns, on the last stage. On the others, the next one's `Handover`."""
        seed_generators(seed, self._device)
        self._pass = this = _Pass(stage, given, self._findings, self._payloads, self._absent)
        this.seed = torch.initial_seed()
        try:
            with self._with_notes(stage), suppress(_EndOfStage):
                result = call()
        finally:
            self._pass = None
        if stage < len(self._cut.homes) - 1:
            result = this.hand_over()
        for source in sources_of(result.values if isinstance(result, Handover) else result):
            raise source.missing(f"stage {stage}")
        return result

    def _absent(self, shape: Any, dtype: torch.dtype, source: Source) -> Tensor:
        return absent(shape, dtype, self._device, source, self._watcher)

    @torch._disable_dynamo
    def _call(self, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        this = self._pass
        seed = hash((this.seed if this else torch.initial_seed(), layer.index)) % (1 << 63)
        if this is None and self._cut.homes[layer.stage] != self._rank:
            raise CutError(
                f"A checkpointed part of the model spans a cut, at `{layer.name}`. Checkpoint each "
                "block by itself, or move the cut with Config(cuts=...)."
            )
        if this and layer.stage > this.stage:
            raise _EndOfStage
        if this and self._is_new:
            this.check_inputs([*args, *kwargs.values()])
        if this and layer.stage < this.stage:
            output = this.replay(layer, [*args, *kwargs.values()])
        else:
            self._inside = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self._inside = False
            if this and this.stage < len(self._cut.homes) - 1:
                output = this.record(layer, [*args, *kwargs.values()], output)
        # What is drawn between layers must not depend on whether the last one really ran. This
        # follows from the generator's state alone, so a checkpoint's second run repeats it.
        seed_generators(seed, self._device)
        if this:
            this.seed = seed
        return output


class _Pass:
    def __init__(
        self,
        stage: int,
        given: Handover,
        findings: Findings,
        payloads: Payloads,
        make_absent: Callable[[Any, torch.dtype, Source], Tensor],
    ) -> None:
        self.stage, self.seed = stage, 0
        self._given, self._last_use = given, findings.last_use
        self._payloads, self._absent = payloads, make_absent
        self._calls: list[tuple[int, Any]] = []
        self._counts: Counter[int] = Counter()
        self._kept = {port: value for port, value in given.values.items() if self._goes_on(port)}
        self._expected = [layer.index for layer in findings.calls if layer.stage <= stage]
        self._all = {port: (value, value._version) for port, value in given.values.items()}
        self._inputs = given.inputs

    def check_inputs(self, arguments: list[Any]) -> None:
        if not self._calls:
            self._inputs = fingerprint([each for each in arguments if type(each) is Tensor])
            if self._given.inputs not in (None, self._inputs):
                raise CutError(
                    "The function gave the model other inputs than on the stage before. It runs on "
                    "every stage, so it may use only its batch and the global random generators."
                )

    def replay(self, layer: Layer, arguments: list[Any]) -> Any:
        transcript, position = self._given.calls, len(self._calls)
        if position >= len(transcript) or transcript[position][0] != layer.index:
            raise CutError(_DIFFERENT_PATHS.format(layer.name))
        ports = self._begin(layer)

        def fetch(form: tuple[str, list[int]]) -> Tensor:
            if (value := self._given.values.get(next(ports))) is None:
                source = Source(f"the output of `{layer.name}`", _NOT_SENT)
                return self._absent(form[1], getattr(torch, form[0]), source)
            return value.clone()  # the model may change it in place

        self._calls.append(transcript[position])
        return self._payloads.decode(transcript[position][1], arguments, fetch)

    def record(self, layer: Layer, arguments: list[Any], output: Any) -> Any:
        """The model gets copies of what is sent: the next stage repeats what it does to them."""
        if len(self._calls) < len(self._given.calls):
            raise CutError(_DIFFERENT_PATHS.format(layer.name))
        ports, tensors, sent = self._begin(layer), [], len(self._kept)

        def store(tensor: Tensor) -> tuple[str, list[int]]:
            if self._goes_on(port := next(ports)):
                self._kept[port], tensor = tensor, tensor.clone()
            elif torch.is_grad_enabled():
                self._all[port] = tensor, tensor._version
            tensors.append(tensor)
            return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)

        encoded = self._payloads.encode(output, arguments, store, layer.name)
        self._calls.append((layer.index, encoded))
        if len(self._kept) == sent:
            return output
        return self._payloads.decode(encoded, arguments, lambda _: tensors.pop(0))

    def hand_over(self) -> Handover:
        """Off the dry run's path, as when layers are dropped at random, anything may be needed."""
        values = self._kept
        if [index for index, _ in self._calls] != self._expected:
            values |= {
                port: each for port, (each, then) in self._all.items() if each._version == then
            }
        return Handover(self._calls, values, self._inputs)

    def _begin(self, layer: Layer) -> Iterator[Port]:
        self._counts[layer.index] += 1
        return ((layer.index, self._counts[layer.index], place) for place in count())

    def _goes_on(self, port: Port) -> bool:
        return self._last_use.get(port, 0) > self.stage


def _identity(function: Any, depth: int = 3) -> object:
    """Equal for functions that are made anew for each step from the same code and switches."""
    if isinstance(function, functools.partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    else:
        parts = []
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # the variable has no value yet
                parts.append(cell.cell_contents)
    inner = tuple(
        part if isinstance(part, bool) else _identity(part, depth - 1)
        for part in parts
        if depth and (isinstance(part, bool) or callable(part))
    )
    return getattr(function, "__code__", type(function)), inner
