"""The exchanges of activations within a tensor group, each paired with its gradient's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.comm import parts
from shoal.comm.mesh import Mesh
from shoal.data.random_state import OwnDraws
from shoal.geometry import Split

Move = Callable[[Tensor], Tensor]

# What the ranks of a group must do together.
WORK = "read its split logits or hidden states", "took a loss", "ran backward", "ran it"
READ, LOSS, BACKWARD, PASS = range(len(WORK))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Move, back: Move) -> Tensor:
        ctx.moves = back, there
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return exchange(gradient, *ctx.moves), None, None


exchange: Callable[[Tensor, Move, Move], Tensor] = _Exchange.apply


def _same(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


class Group:
    """A tensor that all ranks have whole also has its whole gradient on each, unless `shared`."""

    def __init__(self, mesh: Mesh, model: nn.Module) -> None:
        self.rank, self.size = mesh.tensor.rank, mesh.tensor.size
        self.own_draws = OwnDraws(mesh.device, self.rank)
        self.is_apart = False  # between a column split and the row split that follows it
        self.check_together: Callable[[int], None] = lambda work: None
        self._transport, self.model = mesh.tensor, model
        self._shared: tuple[Tensor, int, Tensor] | None = None

    def split(self, axis: int, length: int, segments: int = 1) -> Split:
        return Split(axis, length, self.size, self.rank, segments)

    def shared(self, tensor: Tensor, share: Move | None = None) -> Tensor:
        """For ranks that each do a part of the work on it: its gradient is the sum of theirs.

        Queries, keys and values come from one input, and need one exchange between them.
        """
        if self._shared and self._shared[0] is tensor and self._shared[1] == tensor._version:
            return self._shared[2]
        if not (share or (tensor.requires_grad and torch.is_grad_enabled())):
            return tensor
        result = share(tensor) if share else exchange(tensor, _same, self._transport.sum)
        self._shared = (tensor, tensor._version, result) if self.is_apart else None
        return result

    def summed(self, partial_sum: Tensor) -> Tensor:
        return exchange(partial_sum, self._transport.sum, _same)

    def joined(self, part: Tensor, split: Split) -> Tensor:
        return exchange(part, partial(self._join, split), partial(_take_copy, split))

    def taken(self, whole: Tensor, split: Split) -> Tensor:
        return exchange(whole, partial(_take_copy, split), partial(self._join, split))

    def summed_rows(self, partial_sum: Tensor, split: Split) -> Tensor:
        return exchange(partial_sum, partial(self._sum_rows, split), partial(self._join, split))

    def shared_rows(self, rows: Tensor, split: Split) -> Tensor:
        return exchange(rows, partial(self._join, split), partial(self._sum_rows, split))

    def part_ways(self) -> None:
        """Dropout must not repeat one rank's mask on another's heads."""
        self.is_apart = True
        if self.model.training:
            self.own_draws.begin()

    def rejoin(self) -> None:
        self.is_apart, self._shared = False, None
        self.own_draws.end()

    def _join(self, split: Split, part: Tensor) -> Tensor:
        return parts.join(part, split, self._transport)

    def _sum_rows(self, split: Split, whole: Tensor) -> Tensor:
        flat = self._transport.scratch(whole.numel(), whole.dtype)
        flat.view(whole.shape).copy_(whole)
        mine = whole.new_empty(split.shape_of(whole.shape, self.rank))
        self._transport.reduce(flat, tuple(b * whole.shape[1] for b in split.bounds), mine.view(-1))
        return mine


def _take_copy(split: Split, whole: Tensor) -> Tensor:
    return parts.take(whole, split).clone(memory_format=torch.contiguous_format)
