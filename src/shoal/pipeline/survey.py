"""The dry run: the whole model on made-up weights, to see what would have to cross each cut.

Layers' outputs can be sent on. Anything else that one stage makes and another uses is refused,
since a stage that skips a layer would otherwise go on without it.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import CutError
from shoal.pipeline.cut import Cut, Layer
from shoal.pipeline.payload import Payloads
from shoal.pipeline.traced import (
    Port,
    Source,
    Swap,
    Watcher,
    sources_of,
    swapped,
    trace,
    traced_in,
)
from shoal.structure import Record

_MADE_UP_WEIGHT = 1e-3  # not 0, which normalised weights would turn into NaN


@dataclass
class Findings:
    last_use: dict[Port, int] = field(default_factory=dict)  # the last stage that needs each
    notes: list[tuple[Layer, nn.Module, str]] = field(default_factory=list)  # layers' attributes


def parameter_source(record: Record, cut: Cut) -> Source:
    stages = frozenset(stage for stage, home in enumerate(cut.homes) if home in record.holders)
    remedy = f"Give every stage a copy with Config(every_stage=[{record.name!r}])."
    return Source(f"`{record.name}`", remedy, stages)


def inner_source(layer: Layer) -> Source:
    return Source(
        f"a tensor that `{layer.name}` makes but does not return, such as an auxiliary loss",
        "Have the layer return it, leave it out of the loss, or train without a pipeline.",
        frozenset([layer.stage]),
    )


def parameter_swaps(model: nn.Module, stand_ins: dict[int, Tensor]) -> list[Swap]:
    """`stand_ins` go by the id of the parameter."""
    return [
        (module._parameters, name, stand_ins[id(parameter)])
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if id(parameter) in stand_ins
    ]


def forward_swaps(layers: list[Layer], call: Callable[..., Any]) -> list[Swap]:
    """Each layer's `forward` becomes `call(layer, forward, ...)`. Its hooks stay outside."""
    return [(vars(e.module), "forward", partial(call, e, e.module.forward)) for e in layers]


class Survey(Watcher):
    def __init__(self, cut: Cut, payloads: Payloads) -> None:
        self._cut, self._payloads = cut, payloads
        self._last_stage = len(cut.homes) - 1
        self._findings = Findings()
        self._calls: Counter[Layer] = Counter()
        self._latest: Layer | None = None
        self._inside: Layer | None = None

    def run(
        self, model: nn.Module, records: list[Record], device: torch.device, call: Callable[[], Any]
    ) -> Findings:
        swaps = parameter_swaps(model, self._made_up(records, device))
        swaps += forward_swaps(self._cut.layers, self._call)
        swaps += [
            (module._buffers, name, buffer.clone())
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        try:
            with swapped(swaps), self._undoing_notes(model):
                self._use(sources_of(call()), self._last_stage, "the result")
                inside = self._cut.layer_of
                buffers = [each._buffers for each in model.modules() if each not in inside]
                self._use(sources_of(buffers), self._last_stage, "a buffer")
        finally:
            self.watching = False
        return self._findings

    def on_read(self, sources: frozenset[Source], operation: str) -> None:
        if self._inside:
            return self._use(sources, self._inside.stage, f"`{self._inside.name}`")
        for stage in range(self._latest.stage if self._latest else 0, self._last_stage + 1):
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
                raise source.missing(where)

    def _call(self, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        self._check_order(layer)
        self._latest = self._inside = layer
        try:
            output = forward(*args, **kwargs)
            self.on_read(sources_of(output), "")
        finally:
            self._inside = None
        self._calls[layer] += 1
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

    def _check_order(self, layer: Layer) -> None:
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise CutError(
                f"`{layer.name}` runs inside an autograd Function, where no stage can begin or "
                "end. With torch.utils.checkpoint, pass use_reentrant=False."
            )
        if (latest := self._latest) is None or latest.stage <= layer.stage:
            return
        if self._calls[layer]:
            raise CutError(
                f"`{layer.name}` runs again after `{latest.name}`, which is on a later stage. A "
                "pipeline takes one forward pass for each micro-batch: join the inputs into one "
                "batch, and call generate() outside train_step() and evaluate()."
            )
        smaller = min(layer, latest, key=lambda e: sum(p.numel() for p in e.module.parameters()))
        raise CutError(
            f"`{layer.name}` runs after `{latest.name}`, but is defined before it and is on an "
            f"earlier stage. Run it on every stage with Config(every_stage=[{smaller.name!r}])."
        )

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

    @contextmanager
    def _undoing_notes(self, model: nn.Module) -> Iterator[None]:
        """Modules must not keep what they worked out from made-up weights."""
        before = {module: dict(vars(module)) for module in model.modules()}
        layer_of = self._cut.layer_of
        try:
            yield
        finally:
            for module, old in before.items():
                for name, value in list(vars(module).items()):
                    if value is not old.get(name) and traced_in(value):
                        del vars(module)[name]
                        vars(module).update({name: old[name]} if name in old else {})
                        if module in layer_of:
                            self._findings.notes.append((layer_of[module], module, name))
