"""Applies a plan: notes each weight's split on its record, and wraps the modules that use parts."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.errors import ConfigError
from shoal.geometry import Split
from shoal.hooks import Handle, wrap_forward
from shoal.structure import Record, blocks_of
from shoal.tensor import layers
from shoal.tensor.checks import Together, compare_early
from shoal.tensor.group import BACKWARD, PASS, Group
from shoal.tensor.plan import HEAD_COUNTS, Style, member, plan_for

L = TypeVar("L", bound=layers.Local)

_SELF_CONTAINED = ("embedding_rowwise", "embedding_colwise", "colwise_gather_output")
_OUTPUTS, _INPUTS = -2, -1  # the axes of a weight that is stored as nn.Linear stores it


class Splitting:
    def __init__(self, model: nn.Module, records: list[Record], mesh: Mesh, config: Config) -> None:
        self.group = Group(mesh, model)
        self._model, self._mesh, self._config = model, mesh, config
        self._records = {id(record.parameter): record for record in records}
        self._block_of = {each: block for block in blocks_of(model) for each in block.modules()}
        self._names = {module: name for name, module in model.named_modules()}
        self._layers: dict[nn.Module, layers.Local] = {}
        self._compared: dict[nn.Module, str] = {}
        if config.tensor == 1:
            return
        if any(type(module).__name__ == "PrefixEncoder" for module in self._names):
            raise ConfigError("Prefix tuning makes keys for all heads, so it cannot be split.")
        plan = plan_for(model, config)
        # Modules first, since a parameter or a number joins its module's layer.
        modules = dict(model.named_modules())
        for name in sorted(plan, key=lambda name: name not in modules):
            self._apply(name, plan[name])
        for name, module in model.named_modules() if config.sequence_parallel else ():
            if (
                type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
                and module not in self._layers
            ):
                self._add(layers.Norm, name, module).partly_used += self._places(module)

    def install(self) -> list[Handle]:
        if not self._layers:
            return []
        handles = [wrap_forward(module, layer) for module, layer in self._layers.items()]
        handles += compare_early(self._compared, self._layers)
        return [*handles, Together(self._model, self._mesh, self.group).handle]

    def before_step(self) -> None:
        """A loss may call parts of the model, which would not bring the generators into step."""
        self.group.check_together(PASS)

    def before_backward(self) -> None:
        self.group.check_together(BACKWARD)

    def _apply(self, name: str, style: Style) -> None:
        parent, last = member(self._model, name)
        target, kind = getattr(parent, last), style.kind
        if style.leaves_parts:
            self._check_heads(name, parent)
            owner = self._block_of.get(parent, parent)
            if owner in self._block_of or self._config.pipeline == 1:
                self._compared[owner] = self._names[owner] or "model"
        # PEFT wraps a head or an embedding that is to be trained whole.
        is_wrapped = type(target).__name__.endswith("Wrapper") and kind in _SELF_CONTAINED
        if kind == "replicate" or is_wrapped:
            return
        if not isinstance(target, nn.Module):
            self._apply_to_attribute(name, parent, last, style)
        elif kind == "replicated_with_grad_allreduce":
            self._add(layers.Local, name, target).partly_used += self._places(target)
        elif kind == "moe_tp_experts":
            self._add(layers.Experts, name, target)
        elif kind == "mla_kv_a_proj":
            self._add(layers.LatentKeys, name, target).width = parent.config.qk_rope_head_dim  # type: ignore[union-attr,assignment]
        elif kind.startswith("embedding"):
            self._split_embedding(name, target, kind)
        else:
            self._split_linear(name, target, style)

    def _apply_to_attribute(self, name: str, parent: nn.Module, last: str, style: Style) -> None:
        layer = self._layers.get(parent) or self._add(layers.Local, name, parent)
        value, kind = getattr(parent, last), style.kind
        if (kind == "divide") != isinstance(value, int):
            raise _misfit(name, value, kind)
        if kind == "divide":
            self._check_divides(name, value)
            layer.numbers.append((vars(parent), last, value // self.group.size))
        elif kind == "replicated_with_grad_allreduce":
            layer.partly_used += self._places(parent, last)
        else:
            axis = _OUTPUTS if "colwise" in kind and value.dim() > 1 else _INPUTS
            self._split(layer, parent, last, axis, style.segments)

    def _split_linear(self, name: str, module: Any, style: Style) -> None:
        base, by_columns = getattr(module, "base_layer", module), "colwise" in style.kind
        transposed = type(base).__name__ == "Conv1D"  # GPT-2's
        if not (isinstance(base, nn.Linear) or transposed) or "wise" not in style.kind:
            raise _misfit(name, module, style.kind)
        layer: Any = self._add(layers.Columns if by_columns else layers.Rows, name, module)
        axis = _OUTPUTS if by_columns != transposed else _INPUTS
        split = self._split(layer, base, "weight", axis, style.segments)
        layer.split = dataclasses.replace(split, axis=-1)
        if by_columns:
            layer.gathers = not style.leaves_parts
            layer.is_head = layer.gathers and module not in self._block_of
            layer.numbers += [
                (vars(base), "nf", split.shape_of((0, 0), split.rank)[axis])
            ] * transposed
            if base.bias is not None:
                self._split(layer, base, "bias", -1, style.segments)
        else:
            layer.by_token = self._config.sequence_parallel and module in self._block_of
            layer.bias = next(iter(self._places(base, "bias")), None)
        for first, second in _adapters(name, module) if base is not module else ():
            self._split(
                layer,
                second if by_columns else first,
                "weight",
                _OUTPUTS if by_columns else _INPUTS,
                style.segments,
            )
            layer.partly_used += self._places(first if by_columns else second)

    def _split_embedding(self, name: str, module: nn.Module, kind: str) -> None:
        if hasattr(module, "base_layer"):
            return  # an adapted embedding reads its whole table
        if not isinstance(module, nn.Embedding) or module.scale_grad_by_freq:
            raise _misfit(name, module, kind)
        if kind == "embedding_colwise":
            columns = self._add(layers.Columns, name, module)
            columns.split, columns.gathers = self._split(columns, module, "weight", -1), True
            return
        layer = self._add(layers.Vocabulary, name, module)
        layer.split = self._split(layer, module, "weight", _OUTPUTS)
        own, padding = layer.split.runs(self.group.rank)[0], module.padding_idx
        place = own.index(padding) if padding is not None and padding in own else None
        layer.numbers.append((vars(module), "padding_idx", place))

    def _split(
        self, layer: layers.Local, module: nn.Module, name: str, axis: int, segments: int = 1
    ) -> Split:
        if not (place := next(iter(self._places(module, name)), None)):
            raise ConfigError(
                f"`{layer.name}` computes its {name}, as weight norm does, so that cannot be split."
            )
        record = place[2]
        split = self.group.split(axis, record.shape[axis], segments)
        if split.length % segments or split.length // segments < split.ranks:
            raise ConfigError(
                f"`{record.name}`, of shape {tuple(record.shape)}, cannot be split into "
                f"{segments} x {split.ranks} parts."
            )
        if record.split not in (None, split):
            raise ConfigError(f"The tensor plan splits {' = '.join(record.names)} in two ways.")
        if record.split is None:
            whole = record.shaped(torch.empty(record.numel, device="meta"))
            part = torch.empty_like(
                whole.narrow(axis, 0, split.shape_of(whole.shape, split.rank)[axis])
            )
            parameter = nn.Parameter(torch.empty(0, device=self._mesh.device))
            record.part = dataclasses.replace(
                record, parameter=parameter, shape=part.shape, stride=part.stride()
            )
            record.split = split
        layer.parts.append(place)
        return split

    def _add(self, kind: type[L], name: str, module: nn.Module) -> L:
        self._layers[module] = layer = kind(name, module, self.group)
        return layer

    def _places(self, module: nn.Module, only: str | None = None) -> list[layers.Place]:
        return [
            (owner._parameters, name, self._records[id(parameter)])
            for owner in ([module] if only else module.modules())
            for name, parameter in owner._parameters.items()
            if parameter is not None and only in (None, name)
        ]

    def _check_heads(self, name: str, parent: nn.Module) -> None:
        if "attention" in type(parent).__name__.lower():
            numbers = getattr(getattr(parent, "config", None), "__dict__", {}) | vars(parent)
            for key in HEAD_COUNTS:
                if type(count := numbers.get(key)) is int:
                    self._check_divides(f"{name.rpartition('.')[0]}.{key}", count)

    def _check_divides(self, name: str, count: int) -> None:
        if count % self.group.size:
            raise ConfigError(
                f"Config(tensor={self.group.size}) does not divide `{name}`, which is {count}. "
                "Choose another size, or give that module the style 'replicate' in tensor_plan."
            )


def _adapters(name: str, module: Any) -> Iterator[tuple[nn.Linear, nn.Linear]]:
    """Each LoRA adapter's two matrices."""
    pairs = [(module.lora_A[key], module.lora_B[key]) for key in getattr(module, "lora_A", ())]
    weights = {id(each.weight) for pair in pairs for each in pair}
    expected = weights | {id(each) for each in module.base_layer.parameters()}
    if {id(each) for each in module.parameters()} != expected or getattr(
        module, "lora_variant", False
    ):
        raise ConfigError(f"`{name}` has an adapter other than plain LoRA, which cannot be split.")
    return iter(pairs)


def _misfit(name: str, target: object, kind: str) -> ConfigError:
    return ConfigError(
        f"The tensor plan gives `{name}` the style {kind!r}, which does not fit a "
        f"{type(target).__name__}."
    )
