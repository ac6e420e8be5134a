"""The dry run: the whole model on made-up weights, to see what would have to cross each cut.

Layers' outputs can be sent on. Anything else that one stage makes and another uses is refused,
since a stage that skips a layer would otherwise go on without it.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import CutError, listing
from shoal.hooks import Swap, parameter_swaps, swapped
from shoal.pipeline.cut import Cut, Layer
from shoal.pipeline.payload import Payloads
from shoal.pipeline.traced import (
    Port,
    Source,
    Watcher,
    sources_of,
    trace,
)
from shoal.state import Note, State, is_same
from shoal.structure import Record

_MOST_COPIED = 6  # weights; with more, the loss is about the whole model
_MADE_UP_WEIGHT = 1e-3  # not 0, which normalised weights would turn into NaN


@dataclass
class Findings:
    calls: list[Layer] = field(default_factory=list)
    last_use: dict[Port, int] = field(default_factory=dict)  # the last stage that needs each
    notes: dict[Note, int] = field(default_factory=dict)  # the first stage that writes each


def parameter_source(record: Record, cut: Cut) -> Source:
    stages = frozenset(stage for stage, home in enumerate(cut.homes) if home in record.holders)
    return Source(f"`{record.name}`", _copying([record.name]), stages, weight=record.name)


def inner_source(layer: Layer) -> Source:
    return Source(
        f"a value that `{layer.name}` makes but does not return, such as an auxiliary loss",
        "Have the layer return it, keep both on one stage with Config(cuts=...), or train without "
        "a pipeline.",
        frozenset([layer.stage]),
    )


def _copying(names: list[str]) -> str:
    if len(names) > _MOST_COPIED:
        return "For a penalty on all weights, use the optimizer's weight_decay."
    return f"Give every stage a copy with Config(every_stage={names})."


def forward_swaps(layers: list[Layer], call: Callable[..., Any]) -> list[Swap]:
    """Each layer's `forward` becomes `call(layer, forward, ...)`. Its hooks stay outside."""
    return [(vars(e.module), "forward", partial(call, e, e.module.forward)) for e in layers]


class Survey(Watcher):
    def __init__(self, cut: Cut, payloads: Payloads) -> None:
        self._cut, self._payloads = cut, payloads
        self._last_stage = len(cut.homes) - 1
        self._findings = Findings()
        self._calls: Counter[Layer] = Counter()
        self._stage = 0  # the latest that a layer has run on
        self._inside: Layer | None = None
        self._faults: dict[Source, str] = {}  # each with where it is first used

    def run(
        self, model: nn.Module, records: list[Record], device: torch.device, call: Callable[[], Any]
    ) -> Findings:
        swaps = parameter_swaps(model, self._made_up(records, device))
        swaps += forward_swaps(self._cut.layers, self._call)
        self._between = [each for each in model.modules() if each not in self._cut.layer_of]
        with swapped(swaps):
            self._state = State(model.modules())
            try:
                self._use(sources_of(call()), self._last_stage, "the result")
                self._reach(self._last_stage)
                buffers = [module._buffers for module in self._between]
                self._use(sources_of(buffers), self._last_stage, "a buffer")
                for note in self._state.written(self._cut.layer_of):
                    self._findings.notes[note] = self._cut.layer_of[note.module].stage
            finally:
                self.watching = False
                self._state.restore()
        self._check_order()
        self._check_faults()
        return self._findings

    def on_read(self, sources: frozenset[Source], operation: str) -> None:
        if self._inside:
            return self._use(sources, self._inside.stage, f"`{self._inside.name}`")
        for stage in range(self._stage, self._last_stage + 1):
            self._use(sources, stage, f"`{operation}`, between layers,")

    def on_derive(self, sources: frozenset[Source]) -> frozenset[Source]:
        if self._inside:
            self.on_read(sources, "")
            return frozenset([inner_source(self._inside)])
        return sources

    def _use(self, sources: frozenset[Source], stage: int, where: str) -> None:
        last_use = self._findings.last_use
        for source in sorted(sources, key=str) if len(sources) > 1 else sources:
            if source.port:
                last_use[source.port] = max(stage, last_use.get(source.port, 0))
            elif stage not in source.stages:
                self._faults.setdefault(source, where)

    def _call(self, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        self._check_call(layer)
        self._reach(layer.stage)
        self._findings.calls.append(layer)
        self._calls[layer] += 1
        with self._running(layer, [*args, *kwargs.values()]) as traced:
            output = forward(*map(traced, args), **{k: traced(v) for k, v in kwargs.items()})
            self.on_read(sources_of(output), "")
        if layer.stage == self._last_stage:
            return output
        places = count()

        def as_port(tensor: Tensor) -> Tensor:
            # A new object, so that a reference which the layer has kept does not pass for it.
            port = (layer.index, self._calls[layer], next(places))
            with torch._C.DisableTorchFunctionSubclass():
                return trace(tensor.detach(), frozenset([Source("", "", port=port)]), self)

        arguments = [*args, *kwargs.values()]
        encoded = self._payloads.encode(output, arguments, as_port, layer.name)
        return self._payloads.decode(encoded, arguments, lambda tensor: tensor)

    @contextmanager
    def _running(self, layer: Layer, arguments: list[Any]) -> Iterator[Callable[[Any], Any]]:
        """Gives the function that lets all that the layer makes from an argument be traced."""
        ordinary = [(each, each._version) for each in arguments if type(each) is Tensor]
        aliases = {id(each): trace(each.detach(), frozenset(), self) for each, _ in ordinary}
        before = _plain_contents(arguments)
        self._inside = layer
        try:
            yield lambda value: aliases.get(id(value), value)
        finally:
            self._inside = None
        for tensor, version in ordinary:
            if tensor._version != version:
                trace(tensor, frozenset([inner_source(layer)]), self)
        after = _plain_contents(arguments)
        if any(not is_same(after[key], before[key]) for key in after.keys() & before.keys()):
            self._use(frozenset([inner_source(layer)]), self._last_stage, "its changed argument")

    def _reach(self, stage: int) -> None:
        """All that has been written between layers so far, the stages from here on write too."""
        if stage > self._stage or stage == self._last_stage:
            for note in self._state.written(self._between):
                self._findings.notes.setdefault(note, self._stage)
        self._stage = max(stage, self._stage)

    def _check_call(self, layer: Layer) -> None:
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise CutError(
                f"`{layer.name}` runs inside an autograd Function, where no stage can begin or "
                "end. With torch.utils.checkpoint, pass use_reentrant=False."
            )
        if self._calls[layer] and layer.stage < self._stage:
            raise CutError(
                f"`{layer.name}` runs again after `{self._findings.calls[-1].name}`, which is on a "
                "later stage. A pipeline takes one forward pass for each micro-batch: join the "
                "inputs into one batch, and call generate() outside train_step() and evaluate()."
            )

    def _check_order(self) -> None:
        for first, second in pairwise(self._findings.calls):
            if second.stage < first.stage:
                order = self._cut.shortest_names(list(self._calls))
                raise CutError(
                    f"`{second.name}` runs after `{first.name}`, but is defined before it and is "
                    f"on an earlier stage. Give the order of use with Config(layer_order={order})."
                )

    def _check_faults(self) -> None:
        weights = [source.weight for source in self._faults if source.weight]
        for source, where in self._faults.items():
            if source.weight:
                source = Source(listing(f"`{name}`" for name in weights), _copying(weights))
            raise source.missing(where)

    def _made_up(self, records: list[Record], device: torch.device) -> dict[int, Tensor]:
        """All lie on one buffer for each dtype, with their real shapes and strides."""
        dtypes = {
            each: each.dtype if each.widens_inputs else each.compute_dtype for each in records
        }
        memory = {}
        for dtype in set(dtypes.values()):
            numel = max(record.numel for record in records if dtypes[record] == dtype)
            value = _MADE_UP_WEIGHT if dtype.is_floating_point else 0
            memory[dtype] = torch.full((numel,), value, dtype=dtype, device=device)
        return {
            id(record.parameter): trace(
                record.shaped(memory[dtype]), frozenset([parameter_source(record, self._cut)]), self
            )
            for record, dtype in dtypes.items()
        }


def _plain_contents(arguments: list[Any]) -> dict[tuple[int, object], Any]:
    """The numbers and texts in the arguments that are containers. Tensors there are traced."""
    return {
        (at, key): value
        for at, each in enumerate(arguments)
        if isinstance(each, dict | list)
        for key, value in (each.items() if isinstance(each, dict) else enumerate(each))
        if isinstance(value, int | float | str)
    }
