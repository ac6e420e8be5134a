"""What a split module does around its own `forward`, which sees this rank's part of its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import ConfigError
from shoal.geometry import Split
from shoal.hooks import Swap, swapped
from shoal.structure import Record, is_held
from shoal.tensor.group import Group
from shoal.tensor.parted import BY_CLASS, BY_TOKEN, Parted, is_parted, own_indices, parted

Forward = Callable[..., Any]
Place = tuple[dict[str, Any], str, Record]  # a module's table of parameters, and a name in it


@dataclass(eq=False)
class Local:
    """A module that runs on its parts, and exchanges nothing."""

    name: str
    module: nn.Module
    group: Group
    parts: list[Place] = field(default_factory=list)
    # Whole on each rank, but used for a part of the work only.
    partly_used: list[Place] = field(default_factory=list)
    numbers: list[Swap] = field(default_factory=list)
    enabled: bool = True

    def __post_init__(self) -> None:
        owners = (each for each in self.module.modules() for _ in each.parameters(recurse=False))
        self._witness = next(owners, self.module)._parameters

    @property
    def is_live(self) -> bool:
        """Inside `gathered`, and in a pipeline's dry run, the model has whole weights."""
        return self.enabled and any(map(is_held, self._witness.values()))

    @torch._disable_dynamo
    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_live:
            return forward(*args, **kwargs)
        if kwargs and not args and type(self) is not Local:
            args = (kwargs.pop(next(iter(kwargs))),)
        return self.run(partial(self._on_parts, forward, **kwargs), *args)

    def run(self, forward: Forward, *args: Any) -> Any:
        return forward(*args)

    def _on_parts(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        swaps = [(table, name, _part_of(record)) for table, name, record in self.parts]
        swaps += [(table, name, self._partly(record)) for table, name, record in self.partly_used]
        with swapped(swaps + self.numbers):
            return forward(*args, **kwargs)

    def _partly(self, record: Record) -> Tensor:
        """The ranks' gradients of a whole weight are averaged, so each counts its share N times."""
        if not (record.parameter.requires_grad and torch.is_grad_enabled()):
            return record.parameter
        record.partly_used, size = True, self.group.size
        (copy := record.parameter.clone()).register_hook(lambda gradient: gradient * size)
        return copy


def _part_of(record: Record) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        if record.parameter._backward_hooks or record.parameter._post_accumulate_grad_hooks:
            raise ConfigError(
                f"`{record.name}` is split over the tensor group, so a hook on it would not run. "
                "Edit its .grad before the step instead."
            )
        return record.part.parameter.requires_grad_(record.parameter.requires_grad)


class Columns(Local):
    """Each rank makes a part of the outputs."""

    split: Split
    gathers = is_head = False

    def run(self, forward: Forward, inputs: Any, *rest: Any) -> Any:  # type: ignore[override]
        if not self.gathers:
            self.group.part_ways()
        output = forward(self._share(inputs), *rest)
        if self.is_head and torch.is_grad_enabled():
            shape = (*output.shape[:-1], self.split.length)
            return parted(output, self.group.split(BY_CLASS, shape[-1]), shape, self.group)
        return self.group.joined(output, self.split) if self.gathers else output

    def _share(self, inputs: Any) -> Tensor:
        if not is_parted(inputs, BY_TOKEN):
            return self.group.shared(_whole(inputs))

        def share(inputs: Any) -> Tensor:
            rows = self.group.shared_rows(inputs.part, inputs.parting)
            return rows.view(inputs.shape).to(inputs.dtype)

        return self.group.shared(inputs, share)


class Rows(Local):
    """Each rank takes a part of the inputs, and their outputs are summed."""

    split: Split
    bias: Place | None = None
    by_token = False

    def run(self, forward: Forward, inputs: Any, *rest: Any) -> Any:  # type: ignore[override]
        group, inputs = self.group, _whole(inputs)
        if inputs.shape[-1] == self.split.length:
            inputs = group.taken(inputs, self.split)
        bias = self.bias and self.bias[2]
        with swapped([(*self.bias[:2], torch.zeros_like(bias.parameter))] if self.bias else []):  # type: ignore[union-attr]
            try:
                output = forward(inputs, *rest)
            finally:  # a checkpoint's second run stops as soon as it has what backward needs
                group.rejoin()
        if not self._leaves_rows(tokens := output.shape[:-1].numel()):
            total = group.summed(output)
            return total + bias.parameter.to(total.dtype) if bias else total
        split = group.split(BY_TOKEN, tokens)
        rows = group.summed_rows(output.reshape(tokens, -1), split)
        rows = rows + self._partly(bias).to(rows.dtype) if bias else rows
        return parted(rows, split, output.shape, group)

    def _leaves_rows(self, tokens: int) -> bool:
        if self.by_token and not (
            torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        ):
            raise ConfigError("With sequence_parallel, a checkpoint needs use_reentrant=False.")
        return self.by_token and torch.is_grad_enabled() and tokens >= self.group.size


class Vocabulary(Local):
    """Each rank looks up the ids that it has rows for."""

    split: Split

    def run(self, forward: Forward, ids: Any, *rest: Any) -> Any:  # type: ignore[override]
        own, elsewhere = own_indices(ids, self.split)
        found = forward(own, *rest)
        return self.group.summed(found.masked_fill(elsewhere[..., None], 0))


class Experts(Local):
    """Each rank runs a part of every expert."""

    def run(self, forward: Forward, *args: Any) -> Any:
        shared = [self.group.shared(_whole(a)) if isinstance(a, Tensor) else a for a in args]
        return self.group.summed(forward(*shared))


class LatentKeys(Local):
    """The rotary part of its output goes straight to each rank's own heads."""

    width: int

    def run(self, forward: Forward, *args: Any) -> Any:
        output = forward(*args)
        rest, rotary = output.split([output.shape[-1] - self.width, self.width], -1)
        return torch.cat([rest, self.group.shared(rotary)], -1)


class Norm(Local):
    """It works on each token alone, so it can take this rank's tokens."""

    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not is_parted(inputs := args[0], BY_TOKEN):
            return forward(*args, **kwargs)
        rows = self._on_parts(forward, inputs.part.to(inputs.dtype))
        return parted(rows, inputs.parting, inputs.shape, self.group)


def _whole(tensor: Any) -> Tensor:
    return tensor.whole() if isinstance(tensor, Parted) else tensor
