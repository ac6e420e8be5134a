"""Finds a mask by training a score for each weight, while the weights stay as they began."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shoal.engine import Engine, Shard, StepResult
from shoal.errors import CheckpointError, ConfigError, ShoalError, listing
from shoal.hooks import Handle, swapped, wrap_forward
from shoal.kernels import OnMadeWeights, kernels_for
from shoal.operations import StandIn
from shoal.sparse.hashing import uniform
from shoal.sparse.masks import (
    Masks,
    Selectors,
    apply_masks,
    check_density,
    counts_of,
    fan_in,
    narrow,
    prunable,
    weight_of,
)
from shoal.sparse.selection import Cutoff, find_cutoff


class _Masked(torch.autograd.Function):
    """The scores get the gradient that the mask would (straight-through)."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scores: Tensor, kept: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return kept.to(weight.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient * ctx.saved_tensors[0], None


def _is_spent(layer: Any) -> bool:
    return vars(layer.scores).get("exported") is False


def _leave_out_scores(layer: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    if _is_spent(layer):
        del state[f"{prefix}scores"]


def _expect_no_scores(layer: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    if _is_spent(layer):
        state.setdefault(f"{prefix}scores", layer.scores)


class Search(ABC):
    """Make it before the optimizers and the engine. It gives each layer a parameter `scores`."""

    def __init__(
        self, model: nn.Module, density: float, steps: int, rounds: int, skip: Selectors, seed: int
    ) -> None:
        check_density(density)
        if not (isinstance(steps, int) and isinstance(rounds, int) and min(steps, rounds) >= 1):
            raise ConfigError(f"steps={steps!r}, rounds={rounds!r}: expected whole numbers from 1.")
        self.is_finished = False
        self._model, self._density, self._skip, self._seed = model, density, skip, seed
        self._steps, self._rounds, self._taken = steps, min(rounds, steps), 0
        self._layers = prunable(model, skip)
        if any(hasattr(layer, "scores") for layer in self._layers.values()):
            raise ConfigError("The model's layers have scores already.")
        self.weights = [each for each in model.parameters() if each.requires_grad]
        self.scores = [self._add_scores(layer) for layer in self._layers.values()]
        self._ran: set[str] = set()
        self._handles: list[Handle] = []
        self._set_phase()

    def attach(self, engine: Engine) -> Masks:
        """Call it once, before `engine.load`. The engine then moves the search on, and saves it."""
        if engine.config.tensor > 1:
            raise ConfigError("A search needs its layers whole; remove Config(tensor=...).")
        self._engine, self._masks = engine, Masks(engine, self._skip, self._seed)
        self._kernels = kernels_for(engine.device, engine.config, deferring=False)
        engine.attach("sparse", self)
        with engine.shards(self.scores) as shards:
            if not all(shard.has_optimizer for shard in shards):
                raise ConfigError("Give search.scores to an optimizer, and that to the engine.")
            for layer, shard in zip(self._layers.values(), shards, strict=True):
                self._begin(
                    shard, uniform(f"{self._seed} scores {shard.name}", shard.indices()), layer
                )
        self._refresh()
        return self._masks

    def finish(self, shuffle: bool = False) -> None:
        """Fix the mask, and let the weights train. `shuffle` moves it at random, as a check."""
        if self.is_finished:
            raise ShoalError("The search has finished already.")
        if self._taken < self._steps:
            raise ShoalError(f"The search has taken {self._taken} of its {self._steps} steps.")
        with self._engine.shards(self.scores) as shards:
            kept = [self._found(name, s) for name, s in zip(self._layers, shards, strict=True)]
            counts = counts_of(shards, kept)
            found = dict(zip(self._layers, zip(shards, kept, strict=True), strict=True))
            if shuffle:
                self._masks.deal(counts)
            else:
                self._masks.set(lambda name: found[name][0].whole(found[name][1]))
            for shard in shards:
                shard.forget_optimizer_state()
                shard.extras.clear()
        self.is_finished = True
        self._set_phase()

    def after_step(self, result: StepResult) -> None:
        if not self.is_finished:
            before, self._taken = self._round, self._taken + 1
            if self._round > before:
                self._check_all_ran()
            self._advance(self._round > before)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._taken, "finished": self.is_finished, "plan": self._plan}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["plan"] != self._plan:
            raise CheckpointError(f"The checkpoint's search is {state['plan']}, not {self._plan}.")
        self._taken, self.is_finished = state["steps"], state["finished"]
        self._ran = set(self._layers) if self._round else self._ran
        self._set_phase()
        self._refresh()

    @property
    def _plan(self) -> str:
        return f"{type(self).__name__}(density={self._density}, steps={self._steps})"

    @property
    def _round(self) -> int:
        return min(self._taken * self._rounds // self._steps, self._rounds)

    @property
    def _density_now(self) -> float:
        return self._density ** (self._round / self._rounds)

    @abstractmethod
    def _begin(self, shard: Shard, draws: Tensor, layer: nn.Module) -> None:
        """Set the first scores, from numbers between 0 and 1."""

    @abstractmethod
    def _masked(self, name: str, weight: Tensor, scores: Tensor) -> Tensor: ...

    @abstractmethod
    def _advance(self, round_is_over: bool) -> None: ...

    @abstractmethod
    def _found(self, name: str, shard: Shard) -> Tensor: ...

    def _refresh(self) -> None:  # noqa: B027 (not every method has any)
        """Work out again what follows from the scores."""

    def _check_all_ran(self) -> None:
        """A weight that the model reads without calling its layer is not masked."""
        with self._engine.shards(self.scores[:1]) as [shard]:
            mine = torch.tensor(
                [name in self._ran for name in self._layers], device=self._engine.device
            )
            ran = shard.total(mine.int()).tolist()
        if idle := [name for name, ranks in zip(self._layers, ran, strict=True) if not ranks]:
            raise ShoalError(
                f"The model has not called {listing(idle)} in a round of the search, so their "
                "scores mean nothing. Keep them dense with `skip`."
            )

    def _add_scores(self, layer: nn.Module) -> nn.Parameter:
        weight = weight_of(layer)
        zeros = torch.zeros(()).expand(weight.shape) if weight.is_meta else torch.zeros_like(weight)
        layer.scores = scores = nn.Parameter(zeros.float())
        vars(scores)["keep_fp32"] = True
        layer.register_state_dict_post_hook(_leave_out_scores)
        layer.register_load_state_dict_pre_hook(_expect_no_scores)
        return scores

    def _set_phase(self) -> None:
        for parameter in self.weights:
            parameter.requires_grad_(self.is_finished)
        for scores in self.scores:
            scores.requires_grad_(not self.is_finished)
            vars(scores)["exported"] = not self.is_finished
        for name, layer in self._layers.items() if not self._handles else ():
            parent = self._model.get_submodule(name.rpartition(".")[0])
            # Torch's attention reads its output layer's weight, and never calls that layer.
            caller = parent if isinstance(parent, nn.MultiheadAttention) else layer
            self._handles.append(wrap_forward(caller, partial(self._call, name)))

    @torch._disable_dynamo
    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        table: dict[str, Any] = self._layers[name]._parameters
        if self.is_finished or isinstance(table["scores"], StandIn):
            return forward(*args, **kwargs)
        if not hasattr(self, "_engine"):
            raise ShoalError("Call search.attach(engine) before running the model.")
        self._ran.add(name)
        masked = self._masked(name, table["weight"], table["scores"])
        with swapped([(table, "weight", masked)]), OnMadeWeights(self._kernels):
            return forward(*args, **kwargs)


class GemMiner(Search):
    """From Rare Gems (Sreenivasan and others, 2022). A weight is used while its score is above 1/2.

    Each of the `rounds` ends by freezing out the lowest scores; with `invert`, as a check, the
    highest. The mask is what was never frozen out; without `unflag`, only its scores above 1/2.
    """

    def __init__(
        self,
        model: nn.Module,
        density: float,
        steps: int,
        rounds: int = 30,
        *,
        unflag: bool = True,
        invert: bool = False,
        skip: Selectors = (),
        seed: int = 0,
    ) -> None:
        super().__init__(model, density, steps, rounds, skip, seed)
        self._unflag, self._invert = unflag, invert

    def _begin(self, shard: Shard, draws: Tensor, layer: nn.Module) -> None:
        shard.limit(0.0, 1.0)
        shard.set(draws)

    def _masked(self, name: str, weight: Tensor, scores: Tensor) -> Tensor:
        # 0 or 1, as the scores are limited. One that is frozen out is masked, and so is 0.
        return _Masked.apply(weight, scores, scores.detach().round())

    def _advance(self, round_is_over: bool) -> None:
        if round_is_over:
            with self._engine.shards(self.scores) as shards:
                values = [-shard.values if self._invert else shard.values for shard in shards]
                apply_masks(shards, narrow(shards, values, self._density_now, self._seed))

    def _found(self, name: str, shard: Shard) -> Tensor:
        return shard.kept if self._unflag else shard.values > 0.5


class EdgePopup(Search):
    """Ramanujan and others, 2020. Each step uses the weights with the largest |score|.

    `scope` takes them from each layer, or from all together; "gradual" does so at a density that
    falls from 1 in `rounds`.
    """

    def __init__(
        self,
        model: nn.Module,
        density: float,
        steps: int,
        scope: Literal["layerwise", "global", "gradual"] = "layerwise",
        rounds: int = 30,
        *,
        skip: Selectors = (),
        seed: int = 0,
    ) -> None:
        if scope not in ("layerwise", "global", "gradual"):
            raise ConfigError(f"scope={scope!r}: expected 'layerwise', 'global' or 'gradual'.")
        super().__init__(model, density, steps, rounds if scope == "gradual" else 1, skip, seed)
        self._scope = scope
        self._cutoffs: dict[str, tuple[Cutoff, str]] = {}

    def _begin(self, shard: Shard, draws: Tensor, layer: nn.Module) -> None:
        shard.set((2 * draws - 1) / math.sqrt(fan_in(layer)))  # as torch's own layers begin

    def _masked(self, name: str, weight: Tensor, scores: Tensor) -> Tensor:
        sizes, (cutoff, full_name) = scores.abs(), self._cutoffs[name]

        def indices() -> Tensor:
            return torch.arange(sizes.numel(), device=sizes.device).view(sizes.shape)

        return _Masked.apply(weight, sizes, cutoff.keeps(sizes.detach(), full_name, indices))

    def _advance(self, round_is_over: bool) -> None:
        self._refresh()

    def _refresh(self) -> None:
        density = self._density_now if self._scope == "gradual" else self._density
        with self._engine.shards(self.scores) as shards:
            named = list(zip(self._layers, shards, strict=True))
            for group in [[each] for each in named] if self._scope == "layerwise" else [named]:
                members = [shard for _, shard in group]
                size, sizes = (
                    sum(s.shape.numel() for s in members),
                    [s.values.abs() for s in members],
                )
                cutoff = find_cutoff(
                    members, sizes, size - max(round(density * size), 1), self._seed
                )
                self._cutoffs |= {name: (cutoff, shard.name) for name, shard in group}

    def _found(self, name: str, shard: Shard) -> Tensor:
        return self._cutoffs[name][0].keeps(shard.values.abs(), shard.name, shard.indices)
