"""Batch norm over all data ranks' rows, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry
from shoal.config import Config
from shoal.errors import ConfigError
from shoal.hooks import Handle, wrap_forward
from shoal.operations import StandIn

_REQUEST = "batch norm"
_ORDER = 1 << 44  # after every gather and reduce, so that no rank is still on its way to the layer


class SyncedNorms:
    """The sums go by the roll call, so a rank with fewer micro-batches, or none, adds zeros."""

    def __init__(self, model: nn.Module, mesh: Mesh, config: Config) -> None:
        self._mesh, self._mine = mesh, torch.empty(0)
        found = (e for e in model.modules() if isinstance(e, nn.modules.batchnorm._BatchNorm))
        self._norms = list(found) if config.sync_batch_norm else []
        if config.sync_batch_norm and not self._norms:
            raise ConfigError("Config(sync_batch_norm=True), but the model has no batch norm.")
        if own := [each for each in self._norms if isinstance(each, nn.SyncBatchNorm)]:
            raise ConfigError(f"Config(sync_batch_norm=True) replaces {own[0]}; use plain layers.")

    def install(self, weight: Callable[[], float], is_on: Callable[[], bool]) -> list[Handle]:
        """`weight` gives that of the loss whose backward pass is running."""
        self._weight, self._is_on = weight, is_on
        if not self._norms or self._mesh.data_size == 1:
            return []
        self._group = self._mesh.data()
        self._mesh.roll.servers[_REQUEST] = self._serve
        return [wrap_forward(each, partial(self._call, at)) for at, each in enumerate(self._norms)]

    @torch._disable_dynamo
    def _call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on() or any(isinstance(each, StandIn) for each in args):
            return forward(*args, **kwargs)
        with _Replacing(partial(self._normalise, index)):
            return forward(*args, **kwargs)

    def _normalise(
        self,
        index: int,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        **_: Any,
    ) -> Tensor:
        wide = torch.promote_types(input.dtype, torch.float32)
        with torch.no_grad(), torch.autocast(input.device.type, enabled=False):
            totals = self._sum(index, _moments(input, wide))
            count, mean, variance = _track(totals, running_mean, running_var, momentum)
        weight, bias = (
            each if each is None else each.to(wide, copy=True) for each in (weight, bias)
        )
        mean_over_ranks = partial(self._mean_gradients, index, count)
        return _Normalise.apply(
            input, weight, bias, mean.to(wide), variance.to(wide), eps, mean_over_ranks
        )

    def _mean_gradients(self, index: int, count: Tensor, sums: Tensor) -> Tensor:
        """Each rank's backward runs on its own mean loss, so theirs are brought to one scale."""
        weighted = F.pad(sums.double() * self._weight(), (0, 0, 0, 1))
        return self._sum(index, weighted)[:2] / (count * self._weight())

    def _sum(self, index: int, mine: Tensor) -> Tensor:
        self._mine, in_backward = mine, torch._C._current_graph_task_id() != -1
        order = _ORDER - 1 - index if in_backward else _ORDER + index
        self._mesh.roll.ask(_REQUEST, index, order, mine.shape[1], local=True)
        return self._mine

    def _serve(self, request: Entry, wanted: bool) -> None:
        if wanted:
            self._mine = self._group.sum(self._mine)
        else:
            shape = 3, int(request.value)
            totals = self._group.sum(
                torch.zeros(shape, dtype=torch.float64, device=self._mesh.device)
            )
            norm = self._norms[request.subject]
            if request.order >= _ORDER and norm.num_batches_tracked is not None:  # it may be rank 0
                norm.num_batches_tracked += 1
                momentum = (
                    1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
                )
                _track(totals, norm.running_mean, norm.running_var, momentum)


def _moments(input: Tensor, dtype: torch.dtype) -> Tensor:
    """For each channel: the count of its values, their sum, and the sum of their squares."""
    mean, variance = input.new_zeros(2, input.shape[1], dtype=dtype)
    if input.numel():
        mean, variance = torch.batch_norm_update_stats(input, mean, variance, 0.0)
    moments = torch.ones_like(mean), mean.double(), variance + mean.double().square()
    return torch.stack(moments) * (input.numel() // input.shape[1])


def _track(
    totals: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of all ranks' values."""
    count, mean = totals[0], totals[1] / totals[0]
    variance = (totals[2] / count - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        unbiased = variance * count / (count - 1).clamp(min=1)
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    return count, mean, variance


class _Replacing(TorchFunctionMode):
    """So that a subclass's own `forward` still runs."""

    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced = func is F.batch_norm and kwargs["training"]
        return (self._batch_norm if replaced else func)(*args, **(kwargs or {}))


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        mean_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(
            input, torch.ones_like(mean) if weight is None else weight, mean, variance
        )
        ctx.eps, ctx.mean_over_ranks = eps, mean_over_ranks
        return F.batch_norm(input, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        if not input.numel():
            ctx.mean_over_ranks(mean.new_zeros(2, len(mean)))
            return gradient, *[None] * 6
        inverse = (variance + ctx.eps).rsqrt()
        # As if the statistics were constants. What goes through them is an affine map of the input.
        of_input, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        of_scale, of_shift = ctx.mean_over_ranks(torch.stack([of_weight, of_bias])).to(mean.dtype)
        scale, shift = (weight * inverse * each for each in (of_scale, of_shift))
        of_input -= F.batch_norm(input, mean, variance, scale, shift, False, 0.0, ctx.eps)
        needs = ctx.needs_input_grad
        return of_input, of_weight if needs[1] else None, of_bias if needs[2] else None, *[None] * 4
