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
from shoal.data.random_state import seed_generators
from shoal.errors import CutError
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
from shoal.pipeline.traced import Port, Source, Watcher, absent, sources_of, swapped
from shoal.structure import Record

_DIFFERENT_PATHS = (
    "The stages took different paths through the model, at `{}`. Between layers, the path may "
    "depend only on the batch, layers' outputs and the global random generators."
)
_NOT_SENT = (
    "The dry run did not use it there. Write a loss that changes its inputs during the run as a "
    "second function, which gets its own dry run."
)


@dataclass
class Handover:
    """What one stage gives the next."""

    calls: list[tuple[int, Any]] = field(default_factory=list)  # each layer's index and output
    values: dict[Port, Tensor] = field(default_factory=dict)

    def to_letter(self) -> Letter:
        ports = [(port, value.requires_grad) for port, value in self.values.items()]
        return Letter([self.calls, ports], list(self.values.values()))

    @classmethod
    def from_letter(cls, letter: Letter) -> "Handover":
        calls, ports = letter.note
        pairs = zip(ports, letter.tensors, strict=True)
        return cls(
            calls, {tuple(port): each.requires_grad_(needs) for (port, needs), each in pairs}
        )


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
        self._inside = False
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
            self._surveys[key] = survey.run(self._model, self._records, self._device, call)
        self._findings = self._surveys[key]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Backward passes belong inside too, since they may run layers again."""
        swaps = parameter_swaps(self._model, self._stand_ins)
        swaps += forward_swaps(self._cut.layers, self._call)
        # A loss that begins to read these later must not find old values.
        swaps += [
            (vars(module), name, self._absent((), torch.float32, inner_source(layer)))
            for layer, module, name in self._findings.notes
            if self._cut.homes[layer.stage] != self._rank
        ]
        with swapped(swaps):
            yield

    def forward(self, stage: int, call: Callable[[], Any], given: Handover, seed: int) -> Any:
        """What `call` returns, on the last stage. On the others, the next one's `Handover`."""
        seed_generators(seed, self._device)
        self._pass = this = _Pass(stage, given, self._findings, self._payloads, self._absent)
        try:
            with suppress(_EndOfStage):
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
        this, seed = self._pass, torch.initial_seed()
        if this is None and self._cut.homes[layer.stage] != self._rank:
            raise CutError(
                f"A checkpointed part of the model spans a cut, at `{layer.name}`. Checkpoint each "
                "block by itself, or move the cut with Config(cuts=...)."
            )
        if this and layer.stage > this.stage:
            raise _EndOfStage
        if this and layer.stage < this.stage:
            output = this.replay(layer, [*args, *kwargs.values()])
        else:
            self._inside = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self._inside = False
            if this and this.stage < len(self._cut.homes) - 1:
                this.record(layer, [*args, *kwargs.values()], output)
        # What is drawn between layers must not depend on whether the last one really ran. This
        # follows from the generator's state alone, so a checkpoint's second run repeats it.
        seed_generators(hash((seed, layer.index)), self._device)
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
        self.stage = stage
        self._given, self._last_use = given, findings.last_use
        self._payloads, self._absent = payloads, make_absent
        self._calls: list[tuple[int, Any]] = []
        self._counts: Counter[int] = Counter()
        self._kept = {port: value for port, value in given.values.items() if self._goes_on(port)}
        # The last layer's output goes on in any case, since layers may be dropped at random.
        self._latest: dict[Port, tuple[Tensor, int]] = {}

    def replay(self, layer: Layer, arguments: list[Any]) -> Any:
        transcript, position = self._given.calls, len(self._calls)
        if position >= len(transcript) or transcript[position][0] != layer.index:
            raise CutError(_DIFFERENT_PATHS.format(layer.name))
        ports = self._begin(layer)

        def fetch(form: tuple[str, list[int]]) -> Tensor:
            if (value := self._given.values.get(port := next(ports))) is None:
                source = Source(f"the output of `{layer.name}`", _NOT_SENT)
                return self._absent(form[1], getattr(torch, form[0]), source)
            self._latest[port] = value, value._version
            return value.clone()  # the model may change it in place

        self._calls.append(transcript[position])
        return self._payloads.decode(transcript[position][1], arguments, fetch)

    def record(self, layer: Layer, arguments: list[Any], output: Any) -> None:
        if len(self._calls) < len(self._given.calls):
            raise CutError(_DIFFERENT_PATHS.format(layer.name))
        ports = self._begin(layer)

        def store(tensor: Tensor) -> tuple[str, list[int]]:
            if self._goes_on(port := next(ports)):
                self._kept[port] = tensor.clone()  # the next stage repeats any change in place
            self._latest[port] = tensor, tensor._version
            return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)

        encoded = self._payloads.encode(output, arguments, store, layer.name)
        self._calls.append((layer.index, encoded))

    def hand_over(self) -> Handover:
        latest = {
            port: each for port, (each, then) in self._latest.items() if each._version == then
        }
        return Handover(self._calls, latest | self._kept)

    def _begin(self, layer: Layer) -> Iterator[Port]:
        self._counts[layer.index] += 1
        self._latest = {}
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
