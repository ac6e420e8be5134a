"""Which layers form each stage, and so which ranks hold each parameter."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations, pairwise

import numpy as np
from torch import Tensor, nn

from shoal.config import Config
from shoal.errors import ConfigError, listing
from shoal.pipeline.schedules import SCHEDULES, Schedule
from shoal.structure import Record, blocks_of, select

_MEMORY_SHARE = 0.25  # of a layer's cost; the rest is compute
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(eq=False)
class Layer:
    """A module that runs on one stage only. All the code between layers runs on every stage."""

    name: str
    module: nn.Module
    index: int = 0
    stage: int = 0

    def is_in(self, name: str) -> bool:
        return f"{self.name}.".startswith(f"{name}.")


@dataclass(frozen=True)
class Cut:
    layers: list[Layer]
    schedule: Schedule
    homes: list[int]  # the pipeline rank of each stage

    def names(self) -> list[list[str]]:
        stages = range(len(self.homes))
        return [[each.name for each in self.layers if each.stage == stage] for stage in stages]

    @cached_property
    def layer_of(self) -> dict[nn.Module, Layer]:
        return {module: layer for layer in self.layers for module in layer.module.modules()}

    def whole_blocks(self, model: nn.Module) -> list[nn.Module]:
        """In the model's order. A block that has been opened gives way to its layers."""
        blocks, found = blocks_of(model), []
        for block in (module for module in model.modules() if module in blocks):
            inner = [
                e for e in block.modules() if e in self.layer_of and self.layer_of[e].module is e
            ]
            found += inner or [block]
        return [block for block in found if _size(block)]

    def shortest_names(self, order: list[Layer]) -> list[str]:
        """For `layer_order`: a module's name stands for its layers, if they keep their order."""
        names, rest = [], list(order)
        while rest:
            for name in accumulate(rest[0].name.split("."), "{}.{}".format):
                under = [each for each in self.layers if each.is_in(name) and each in order]
                if under == rest[: len(under)]:
                    break
            names.append(name)
            rest = rest[len(under) :]
        return names

    def home_of(self, module: nn.Module) -> int:
        """The pipeline rank whose state of a module counts. The last runs all of `forward`."""
        return self.homes[self.layer_of[module].stage if module in self.layer_of else -1]


def cut_model(model: nn.Module, records: list[Record], config: Config) -> Cut:
    """Also notes on each record which ranks hold it."""
    if config.pipeline == 1:
        return Cut([], SCHEDULES["1f1b"], [0])
    chosen = select(model, config.every_stage, "every_stage")
    everywhere = {id(parameter) for group in chosen for parameter in group}
    layers = _Finder(model, config, everywhere).layers()
    starts = _given_starts(layers, config.cuts) if config.cuts else None
    heads = [layer.index for layer in layers if _size(layer.module)]
    schedule, homes = _arrange(config, starts, [layers[index].name for index in heads])
    if starts is None:
        costs = _costs(layers)
        starts = [heads[at] for at in balance([costs[index] for index in heads], homes)]
    holders: dict[int, set[int]] = {}
    for layer in layers:
        layer.stage = sum(start <= layer.index for start in starts)
        for parameter in layer.module.parameters():
            holders.setdefault(id(parameter), set()).add(homes[layer.stage])
    cut = Cut(layers, schedule, homes)
    for module in (each for each in model.modules() if each not in cut.layer_of):
        everywhere.update(map(id, module.parameters(recurse=False)))
    for record in records:
        key = id(record.parameter)
        record.holders = tuple(sorted(set(homes) if key in everywhere else holders[key]))
    return cut


def _arrange(
    config: Config, starts: list[int] | None, names: list[str]
) -> tuple[Schedule, list[int]]:
    ranks, name = config.pipeline, str(config.schedule)
    given = len(starts) + 1 if starts else None
    if name == "auto" and given:
        name = {ranks: "1f1b", 2 * ranks: "zb-v"}.get(given, "interleaved")
    elif name == "auto":
        name = "zb-v" if len(names) >= 2 * ranks else "1f1b"
    schedule = SCHEDULES[name]
    homes = schedule.homes(ranks, given if schedule.takes_more else None)
    if given and (given != len(homes) or given % ranks or given < ranks * schedule.stages_per_rank):
        least = ranks * schedule.stages_per_rank if config.schedule != "auto" else ranks
        more = f", {least + ranks - 1}, and so on" if schedule.takes_more else ""
        raise ConfigError(
            f"Config(cuts=...) has {given - 1} names, but pipeline={ranks} with "
            f"schedule={config.schedule!r} takes {least - 1}{more}."
        )
    if not given and len(names) < len(homes):
        raise ConfigError(
            f"Config(pipeline={ranks}, schedule={name!r}) needs {len(homes)} layers with "
            f"parameters, and the model has {len(names)} ({listing(names)}). Use fewer stages, or "
            "name modules inside these in Config(cuts=...)."
        )
    return schedule, homes


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_list(module: nn.Module) -> bool:
    """It runs its children in order, or has no `forward` at all."""
    return type(module).forward in (nn.Sequential.forward, nn.Module.forward)


class _Finder:
    def __init__(self, model: nn.Module, config: Config, everywhere: set[int]) -> None:
        self._model, self._cuts, self._everywhere = model, config.cuts or (), everywhere
        self._order = config.layer_order or ()
        self._blocks = blocks_of(model)
        self._places = Counter(each for _, each in model.named_modules(remove_duplicate=False))
        self._share = _size(model) / config.pipeline

    def layers(self) -> list[Layer]:
        """In the order of their definition, which the dry run checks against that of their use."""
        layers = list(self._within(self._model, ""))
        ends = [index + 1 for index, each in enumerate(layers) if each.module in self._blocks]
        late = layers[ends[-1] :] if ends else []
        layers.sort(key=lambda each: not (each in late and isinstance(each.module, _LOOKUPS)))
        named = [each for name in self._order for each in _named(layers, name, "layer_order")]
        layers = list(dict.fromkeys(named + layers))
        for index, layer in enumerate(layers):
            layer.index = index
        return layers

    def _within(self, parent: nn.Module, prefix: str) -> Iterator[Layer]:
        for name, module in parent.named_children():
            name = prefix + name
            if self._places[module] > 1:
                continue
            if self._is_opened(
                name, module, listed=isinstance(parent, nn.ModuleList | nn.Sequential)
            ):
                yield from self._within(module, f"{name}.")
            elif self._is_layer(name, module, in_order=isinstance(parent, nn.Sequential)):
                yield Layer(name, module)

    def _is_opened(self, name: str, module: nn.Module, listed: bool) -> bool:
        if _is_list(module) or any(cut.startswith(f"{name}.") for cut in self._cuts):
            return True
        if listed or module in self._blocks:
            # Its branches may run in any order, so it stays whole if a rank has room for it.
            only_wraps = sum(_size(child) > 0 for child in module.children()) == 1
            inner = blocks_of(module) if only_wraps or _size(module) > self._share else set()
            self._blocks |= inner
            return bool(inner)
        if not self._blocks.isdisjoint(module.modules()):
            return True
        return _size(module) > self._share / 2 and not list(module.parameters(recurse=False))

    def _is_layer(self, name: str, module: nn.Module, in_order: bool) -> bool:
        parameters = list(module.parameters())
        if parameters and self._everywhere.issuperset(map(id, parameters)):
            return False
        if in_order or module in self._blocks or name in self._cuts:
            return True
        # Norms are small, and often defined far from where they run.
        is_norm = all(each.dim() < 2 for each in parameters)
        keeps_statistics = isinstance(module, nn.modules.batchnorm._NormBase)
        return not is_norm or keeps_statistics or bool(parameters and list(module.buffers()))


def _named(layers: list[Layer], name: str, option: str) -> list[Layer]:
    if not (found := [each for each in layers if each.is_in(name)]):
        raise ConfigError(
            f"Config({option}=...): {name!r} has no layer. The model's layers are "
            f"{listing((layer.name for layer in layers), 12)}."
        )
    return found


def _given_starts(layers: list[Layer], cuts: Sequence[str]) -> list[int]:
    starts = [_named(layers, cut, "cuts")[0].index for cut in cuts]
    if any(first >= second for first, second in pairwise([0, *starts])):
        raise ConfigError(
            f"Config(cuts={tuple(cuts)}) leaves a stage empty. Name the module that begins each "
            "stage after the first, in the model's order."
        )
    return starts


def _costs(layers: list[Layer]) -> list[float]:
    """A weight computes once for each position, and each stride leaves fewer positions."""
    compute, memory, positions = [], [], 1
    seen: set[Tensor] = set()
    for layer in reversed(layers):
        modules = [each for each in layer.module.modules() if not isinstance(each, _LOOKUPS)]
        used = sum(p.numel() for each in modules for p in each.parameters(recurse=False))
        compute.append(used * positions)
        positions *= max(map(_stride_area, modules), default=1)
        memory.append(sum(each.numel() for each in set(layer.module.parameters()) - seen))
        seen.update(layer.module.parameters())
    of_compute, of_memory = (np.array(each, float) / (sum(each) or 1) for each in (compute, memory))
    return ((1 - _MEMORY_SHARE) * of_compute + _MEMORY_SHARE * of_memory)[::-1].tolist()


def _stride_area(module: nn.Module) -> int:
    stride = getattr(module, "stride", None) if hasattr(module, "kernel_size") else None
    if isinstance(stride, int):  # pools leave it as one number for all their dimensions
        return stride ** {"2d": 2, "3d": 3}.get(type(module).__name__[-2:], 1)
    return math.prod(stride) if isinstance(stride, tuple) else 1


def balance(costs: Sequence[float], homes: Sequence[int]) -> list[int]:
    """Where each stage after the first begins, so that the ranks' loads are even."""
    sums, stages = np.array([0.0, *accumulate(costs)]), len(homes)
    # The evenest stages, by dynamic programming on the sum of their squared costs.
    lengths = np.subtract.outer(np.arange(len(sums)), np.arange(len(sums)))
    squares = np.where(lengths > 0, np.subtract.outer(sums, sums) ** 2, np.inf)
    best, choices = squares[:, 0], []
    for _ in range(stages - 1):
        choices.append((best + squares).argmin(1))
        best = (best + squares).min(1)
    bounds = [len(costs)]
    for choice in reversed(choices):
        bounds.insert(0, int(choice[bounds[0]]))

    def unevenness(bounds: list[int]) -> tuple[float, ...]:
        loads = np.diff(sums[bounds])
        of_ranks = np.bincount(homes, loads)
        return tuple(np.round([of_ranks @ of_ranks, loads @ loads], 12))

    # Where a rank has several stages, a light one can make up for a heavy one.
    bounds = [0, *bounds]
    while (better := min(_moves(bounds), key=unevenness)) != bounds:
        bounds = better
    return bounds[1:-1]


def _moves(bounds: list[int]) -> Iterator[list[int]]:
    """These bounds, then those in which one stage has given a layer to another."""
    yield bounds
    for first, stop in combinations(range(1, len(bounds)), 2):
        for step in (1, -1):
            moved = [bound + step * (first <= at < stop) for at, bound in enumerate(bounds)]
            if moved[first - 1] < moved[first] and moved[stop - 1] < moved[stop]:
                yield moved
