"""Whole tensors for optimizers that look at shapes, where a tensor group has split the weight.

The ranks of the group take turns at being a weight's owner, which holds its state.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from shoal.comm.mesh import Mesh
from shoal.zero.unit import Slot


class Joined:
    """The ranks of a tensor group make each call together."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.masters: dict[Slot, Tensor | None] = {}  # flat; None where another rank owns it

    def add(self, slot: Slot) -> None:
        owns = self._owner(slot) == self._mesh.tensor.rank
        new = partial(torch.empty, device=self._mesh.device)
        self.masters[slot] = new(slot.record.numel, dtype=slot.unit.wide_dtype) if owns else None

    def refresh(self, slots: Iterable[Slot]) -> None:
        """The shards stay the true values, which edits and loads reach."""
        for slot in (each for each in slots if each in self.masters):
            values = self.of(slot, slot.unit.master)
            if (master := self.masters[slot]) is not None:
                master.data.copy_(values)

    def of(self, slot: Slot, shard: Tensor) -> Tensor:
        return slot.joined(slot.of_shard(shard).to(self._mesh.device), self._mesh)

    @torch.no_grad()
    def give_back(self, slots: Iterable[Slot]) -> None:
        for slot in (each for each in slots if each in self.masters):
            values = self._mesh.tensor.scratch(slot.record.numel, slot.unit.wide_dtype)
            if (master := self.masters[slot]) is not None:
                values.copy_(master)
            self._mesh.tensor.broadcast(values, self._owner(slot))
            slot.of_shard(slot.unit.master.data).copy_(slot.part_of(values))

    def _owner(self, slot: Slot) -> int:
        return slot.index % self._mesh.tensor.size
