"""DeepSpeed's list of layers, as an `nn.Sequential` for Shoal to cut, and its pipeline engine."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from shoal.data.batches import to_device
from shoal.data.random_state import seed_generators
from shoal.deepspeed.comm import init_distributed
from shoal.deepspeed.engine import DeepSpeedEngine
from shoal.deepspeed.zero import Init
from shoal.errors import ConfigError, ShoalError
from shoal.geometry import even_bounds
from shoal.structure import blocks_of


class LayerSpec:
    def __init__(self, typename: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> None:
        self.typename, self.module_args, self.module_kwargs = typename, args, kwargs

    def build(self) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    def __init__(
        self,
        key: str,
        typename: Callable[..., nn.Module],
        *args: Any,
        forward_fn: Callable[[nn.Module, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = "weight",
        **kwargs: Any,
    ) -> None:
        super().__init__(typename, *args, **kwargs)
        names = [tied_weight_attr] if isinstance(tied_weight_attr, str) else tied_weight_attr
        self.key, self.forward_fn, self.tied_weight_attr = key, forward_fn, names


class _Applied(nn.Module):
    """A function as a layer, so that it runs on one stage only."""

    def __init__(self, function: Callable[..., Any], module: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, inputs: Any) -> Any:
        return self.function(inputs) if self.module is None else self.function(self.module, inputs)


class PipelineModule(nn.Sequential):
    """Every rank has every layer, but the weights of those that are specs as under `zero.Init`."""

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: Any = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Any = None,
        checkpointable_layers: Any = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        if topology is not None or num_stages is None:
            raise ConfigError("Give PipelineModule num_stages; Shoal lays the ranks out itself.")
        if isinstance(loss_fn, nn.Module) and any(e.requires_grad for e in loss_fn.parameters()):
            raise ConfigError("loss_fn has parameters that train; make them the last layer's.")
        init_distributed()
        # Plain attributes, since a Sequential would run any module that it holds.
        vars(self).update(loss_fn=loss_fn, tied_modules={})
        self.num_stages, self._recomputes = num_stages, activation_checkpoint_interval > 0
        given = list(layers)
        with Init():
            for index, layer in enumerate(given):
                if seed_layers:
                    (seed_fn or _seed)(base_seed + index)
                self.append(self._build(layer))
        self._cuts = _cuts(given, partition_method, num_stages)

    def train(self, mode: bool = True) -> Self:
        if isinstance(loss_fn := vars(self)["loss_fn"], nn.Module):
            loss_fn.train(mode)
        return super().train(mode)

    def layout(self) -> dict[str, Any]:
        """Its part of the engine's `Config`."""
        recompute = self._recomputes and bool(blocks_of(self))
        return {"pipeline": self.num_stages, "cuts": self._cuts, "recompute": recompute}

    def _build(self, layer: Any) -> nn.Module:
        if not isinstance(layer, LayerSpec):
            return layer if isinstance(layer, nn.Module) else _Applied(layer)
        module = layer.build()
        if not isinstance(layer, TiedLayerSpec):
            return module
        first = vars(self)["tied_modules"].setdefault(layer.key, module)
        for path in layer.tied_weight_attr:
            parent, _, name = path.rpartition(".")
            setattr(module.get_submodule(parent), name, first.get_parameter(path))
        return _Applied(layer.forward_fn, module) if layer.forward_fn else module


def _seed(seed: int) -> None:
    seed_generators(seed, torch.device("cpu"))


def _cuts(layers: list[Any], method: str, stages: int) -> tuple[str, ...] | None:
    """None lets Shoal balance the stages, which it does by compute as well as by parameters."""
    kind, _, pattern = method.partition(":")
    if kind.lower() not in ("parameters", "uniform", "type"):
        raise ConfigError(f"partition_method is {method!r}; use parameters, uniform or type:REGEX.")
    if kind.lower() == "parameters" or stages == 1:
        return None
    names = (getattr(each, "typename", each) for each in layers)
    names = (getattr(each, "__name__", type(each).__name__) for each in names)
    counted = [index for index, name in enumerate(names) if re.search(pattern, name, re.I)]
    if len(counted) < stages:
        raise ConfigError(f"partition_method={method!r} finds too few layers for {stages} stages.")
    return tuple(str(counted[bound]) for bound in even_bounds(len(counted), stages)[1:-1])


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)


class PipelineEngine(DeepSpeedEngine):
    module: PipelineModule

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if isinstance(loss_fn := vars(self.module)["loss_fn"], nn.Module):
            loss_fn.to(self.device)
        self.num_stages = self.module.num_stages
        self.stage_id = self.global_rank * self.num_stages // self.world_size
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] = lambda batch: batch
        width = self.world_size // self.num_stages
        columns = [list(range(first, self.world_size, width)) for first in range(width)]
        self._stages = dist.new_subgroups_by_enumeration(columns, backend="gloo")[0]

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        self.data_iterator = self.data_iterator if data_iter is None else data_iter
        self.module.train()
        batches = self._read(self.data_iterator, self.gradient_accumulation_steps())
        self._note(result := self.shoal.train_step(iter(batches), self._loss))
        self.micro_steps += len(batches)
        return result.loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Every rank gets the result. The logits are those of the last micro-batch."""
        if reduce_output not in ("avg", None):
            raise ConfigError(f"reduce_output is {reduce_output!r}; expected 'avg' or None.")
        self.module.eval()
        batches = self._read(data_iter, num_micro_batches or self.gradient_accumulation_steps())
        if compute_loss and reduce_output and not return_logits:
            return torch.tensor(self.shoal.evaluate([iter(batches)], self._loss))
        self.shoal.barrier()
        results = []
        with torch.no_grad():  # each rank runs the whole model, and fetches the weights it lacks
            for inputs, labels in (to_device(each, self.device) for each in batches):
                logits = self.module(inputs)
                results.append(self._score(logits, labels) if compute_loss else logits)
        self.shoal.barrier()
        result = tree_map(self._mean, *results) if reduce_output else results
        return (result, logits) if return_logits else result

    def take_training_data(self, dataset: Any) -> None:
        in_order = self.deepspeed_io(dataset, data_sampler=self._sampler(dataset, shuffle=False))
        self.set_dataloader(RepeatingLoader(in_order))

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        self.training_dataloader, self.data_iterator = loader, iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any]) -> None:
        self.data_iterator = iterator

    def set_batch_fn(self, fn: Callable[[Any], Any]) -> None:
        self.batch_fn = fn

    def is_first_stage(self) -> bool:
        return self.stage_id == 0

    def is_last_stage(self) -> bool:
        return self.stage_id == self.num_stages - 1

    def _read(self, batches: Iterator[Any] | None, count: int) -> list[tuple[Any, Any]]:
        """DeepSpeed takes inputs from the first stage's data, and labels from the last one's."""
        ends = self.is_first_stage(), self.is_last_stage()
        taken = [*map(self.batch_fn, islice(batches or (), count))] if any(ends) else []
        mine = [[batch[part] for batch in taken] if ends[part] else None for part in (0, 1)]
        everyones: list[Any] = [None] * self.num_stages
        dist.all_gather_object(everyones, to_device(mine, torch.device("cpu")), self._stages)
        inputs, labels = everyones[0][0], everyones[-1][1]
        if batches is not None and any(ends) and len(taken) < count:
            raise StopIteration
        if not len(inputs) == len(labels) == count:
            raise ShoalError(f"The first and last stages each need {count} micro-batches of data.")
        return list(zip(inputs, labels, strict=True))

    def _loss(self, model: nn.Module, batch: tuple[Any, Any]) -> tuple[Tensor, float]:
        return self._score(model(batch[0]), batch[1]), 1.0

    def _score(self, outputs: Any, labels: Any) -> Tensor:
        loss_fn = vars(self.module)["loss_fn"]
        return outputs if loss_fn is None else loss_fn(outputs, labels)

    def _mean(self, *values: Tensor) -> Tensor:
        """Over micro-batches, and over ranks: each data rank counts as often as any other."""
        dist.all_reduce(total := torch.stack(values).float().mean(0))
        return total / self.world_size
