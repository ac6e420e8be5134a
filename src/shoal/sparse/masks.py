"""Masks on a model's convolution and linear weights, at an exact density on any layout."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from shoal.engine import Engine, Shard
from shoal.errors import ConfigError, ShoalError, listing
from shoal.sparse.hashing import normal, uniform
from shoal.sparse.selection import find_cutoff
from shoal.structure import plain_name, select

Selectors = str | type | Sequence[str | type]

_REWIND = "rewind"
_CLASSIFIER_DENSITY = 0.3  # in SmartRatio


def prunable(model: nn.Module, skip: Selectors = ()) -> dict[str, nn.Module]:
    """The convolution and linear layers, less those that `skip` picks or that are tied."""
    selectors = [skip] if isinstance(skip, str | type) else skip
    skipped = {id(each) for group in select(model, selectors, "skip") for each in group}
    owners = [id(each) for module in model.modules() for each in module.parameters(recurse=False)]
    kinds = (nn.Linear, nn.modules.conv._ConvNd)
    layers = {
        plain_name(name): module
        for name, module in model.named_modules()
        if (isinstance(module, kinds) or type(module).__name__ == "Conv1D")
        and (weight := module._parameters.get("weight")) is not None
        and id(weight) not in skipped
        and owners.count(id(weight)) == 1
    }
    if not layers:
        raise ConfigError("The model has no convolution or linear layer to prune.")
    return layers


def fan_in(layer: nn.Module) -> int:
    shape = weight_of(layer).shape
    return shape[0] if type(layer).__name__ == "Conv1D" else shape[1:].numel()  # GPT-2's


def weight_of(layer: nn.Module) -> Tensor:
    return layer.weight  # type: ignore[return-value]


@torch.no_grad()
def signed_constant_(model: nn.Module, skip: Selectors = ()) -> None:
    """Each weight becomes a random sign times sqrt(2 / fan-in), and each bias 0."""
    for layer in prunable(model, skip).values():
        weight = weight_of(layer)
        weight.copy_((torch.randint(2, weight.shape) * 2 - 1) * math.sqrt(2 / fan_in(layer)))
        if isinstance(layer.bias, Tensor):
            layer.bias.zero_()


def check_density(density: float) -> None:
    if isinstance(density, bool) or not isinstance(density, int | float) or not 0 < density <= 1:
        raise ConfigError(f"density={density!r}: expected the share kept, above 0 and at most 1.")


def counts_of(shards: Sequence[Shard], kept: Iterable[Tensor]) -> list[int]:
    mine = [each.sum() * shard.counts for shard, each in zip(shards, kept, strict=True)]
    return shards[0].total(torch.stack(mine)).tolist()


def keep_largest(
    shards: Sequence[Shard], values: Sequence[Tensor], count: int, seed: int
) -> list[Tensor]:
    """Where the `count` largest values of all these shards are."""
    values, size = [each.float() for each in values], sum(s.shape.numel() for s in shards)
    cutoff = find_cutoff(shards, values, size - count, seed)
    return [cutoff.keeps(each, s.name, s.indices) for s, each in zip(shards, values, strict=True)]


def narrow(
    shards: Sequence[Shard], values: Sequence[Tensor], density: float, seed: int
) -> list[Tensor]:
    """Like `keep_largest`, among the elements that are not masked yet."""
    size = sum(shard.shape.numel() for shard in shards)
    alive = sum(counts_of(shards, (shard.kept for shard in shards)))
    if round(density * size) > alive:
        raise ConfigError(
            f"The density is {alive / size:.4g}, and pruning cannot make it {density}."
        )
    pairs = zip(shards, values, strict=True)
    ranked = [each.masked_fill(~shard.kept, -torch.inf) for shard, each in pairs]
    return keep_largest(shards, ranked, round(density * size), seed)


def apply_masks(shards: Sequence[Shard], kept: Sequence[Tensor]) -> None:
    counts = counts_of(shards, kept)
    if empty := [shard.name for shard, count in zip(shards, counts, strict=True) if not count]:
        raise ShoalError(
            f"This mask would leave nothing of {listing(empty)}, so it was not applied. Choose a "
            "higher density, or keep those layers dense with `skip`."
        )
    for shard, each in zip(shards, kept, strict=True):
        shard.mask(each)


class Masks:
    """Every rank makes each call. Pruned weights are zero from then on, and checkpoints know it."""

    def __init__(self, engine: Engine, skip: Selectors = (), seed: int = 0) -> None:
        if not isinstance(engine, Engine):
            raise ConfigError(f"Masks takes the engine, not a {type(engine).__name__}.")
        self._engine, self._seed = engine, seed
        self._layers = prunable(engine.model, skip)
        self._weights = [weight_of(layer) for layer in self._layers.values()]
        self._sizes = [weight.numel() for weight in self._weights]

    def densities(self) -> dict[str, float]:
        """The share kept of each layer."""
        rows = zip(self._layers, self._counts(), self._sizes, strict=True)
        return {name: count / size for name, count, size in rows}

    def density(self) -> float:
        return sum(self._counts()) / sum(self._sizes)

    def whole(self) -> dict[str, Tensor]:
        """Each layer's mask, on the CPU."""
        with self._engine.shards(self._weights) as shards:
            pairs = zip(self._layers, shards, strict=True)
            return {name: shard.whole(shard.kept).cpu() for name, shard in pairs}

    def set(self, masks: Mapping[str, Tensor] | Callable[[str], Tensor]) -> None:
        """From masks like those of `whole`, or a function that makes each from its name."""
        mask_of = masks if callable(masks) else masks.__getitem__
        with self._engine.shards(self._weights) as shards:
            pairs = zip(self._layers, shards, strict=True)
            apply_masks(shards, [shard.of(mask_of(name).bool()) for name, shard in pairs])

    def prune_by_magnitude(self, density: float) -> None:
        """Keep the largest weights, over all layers."""
        check_density(density)
        with self._engine.shards(self._weights) as shards:
            sizes = [shard.values.abs() for shard in shards]
            apply_masks(shards, narrow(shards, sizes, density, self._seed))

    def prune_at_random(self, density: float) -> None:
        check_density(density)
        with self._engine.shards(self._weights) as shards:
            apply_masks(shards, narrow(shards, [*map(self._lots, shards)], density, self._seed))

    def prune_by_smart_ratio(self, density: float, vgg: bool = False) -> None:
        """Random positions, with more of them in early layers (Su and others, 2020)."""
        check_density(density)
        self.deal(smart_ratio(self._sizes, density, vgg))

    def shuffle(self) -> None:
        """A check: move each layer's mask at random. What it had pruned is 0, until `rewind`."""
        self.deal(self._counts(), f"shuffle {self._engine.steps}")

    def deal(self, counts: Sequence[int], occasion: str = "lots") -> None:
        """Keep this many weights of each layer, at random."""
        with self._engine.shards(self._weights) as shards:
            pairs = zip(shards, counts, strict=True)
            kept = [
                keep_largest([s], [self._lots(s, occasion)], count, self._seed)[0]
                for s, count in pairs
            ]
            apply_masks(shards, kept)

    def reinitialise(self) -> None:
        """A check: draw the weights that are kept anew, Kaiming-normal."""
        with self._engine.shards(self._weights) as shards:
            for layer, shard in zip(self._layers.values(), shards, strict=True):
                draws = normal(f"{self._seed} weights {shard.name}", shard.indices())
                shard.set(draws * math.sqrt(2 / fan_in(layer)))
                shard.forget_optimizer_state()

    def remember(self) -> None:
        """Note all the model's parameters as they are now, for `rewind`."""
        with self._engine.shards(self._engine.model.parameters()) as shards:
            for shard in shards:
                shard.extras[_REWIND] = shard.values.clone()

    def rewind(self) -> None:
        """Put back the remembered parameters, under today's masks, and restart the optimizers."""
        with self._engine.shards(self._engine.model.parameters()) as shards:
            if any(_REWIND not in shard.extras for shard in shards):
                raise ShoalError("rewind() needs a remember() before it.")
            for shard in shards:
                shard.set(shard.extras[_REWIND])
                shard.forget_optimizer_state()

    def _counts(self) -> list[int]:
        with self._engine.shards(self._weights) as shards:
            return counts_of(shards, (shard.kept for shard in shards))

    def _lots(self, shard: Shard, occasion: str = "lots") -> Tensor:
        return uniform(f"{self._seed} {occasion} {shard.name}", shard.indices())


def smart_ratio(sizes: Sequence[int], density: float, vgg: bool) -> list[int]:
    """How many weights each layer keeps. What a layer has no room for goes to the next ones."""
    depth, wanted = len(sizes), round(density * sum(sizes))
    classifier = round(_CLASSIFIER_DENSITY * sizes[-1])
    classifier = max(classifier, wanted - sum(sizes[:-1]))
    if classifier > wanted - (depth - 1):
        raise ConfigError(f"SmartRatio's classifier alone needs more than a density of {density}.")
    shares = [
        size * ((depth - at) ** 2 + (depth - at)) / ((at + 1) ** 2 if vgg else 1)
        for at, size in enumerate(sizes[:-1])
    ]
    counts: list[int] = []
    for at, size in enumerate(sizes[:-1]):
        due = round((wanted - classifier) * sum(shares[: at + 1]) / sum(shares)) - sum(counts)
        counts.append(min(due, size))
    return [*counts, wanted - sum(counts)]
