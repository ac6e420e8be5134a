"""A rank's own elements of each weight, for work that no rank should need a whole model for."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shoal.comm.mesh import Mesh
from shoal.errors import ShoalError
from shoal.structure import plain_name
from shoal.zero.sharding import Sharding
from shoal.zero.unit import AVERAGE, MASK, Slot, assemble


class Shard:
    """This rank's elements of a parameter, flat and on the device. There may be none."""

    def __init__(self, slot: Slot, sharding: Sharding, mesh: Mesh) -> None:
        self.name, self.shape = plain_name(slot.record.name), slot.record.shape
        # Exactly one of the ranks that have an element counts it.
        self.counts = slot.unit.is_first_copy(mesh) and mesh.replicas.rank == 0
        self.extras = slot.extras  # tensors like `values`, which checkpoints hold too
        self.has_optimizer = slot in sharding.optimizers.pieces
        self.was_set = False
        self._slot, self._sharding, self._mesh = slot, sharding, mesh

    @property
    def values(self) -> Tensor:
        """The true values. Change them with `set`."""
        return self._slot.of_shard(self._slot.unit.master.data).to(self._mesh.device)

    def set(self, values: Tensor) -> None:
        self._slot.of_shard(self._slot.unit.master.data).copy_(values)
        self._slot.constrain()
        self.was_set = True

    @property
    def kept(self) -> Tensor:
        """Where the mask leaves the weight free."""
        if MASK in self.extras:
            return self.extras[MASK]
        return torch.ones(self._slot.own_numel, dtype=torch.bool, device=self._mesh.device)

    def mask(self, kept: Tensor) -> None:
        """From now on, the other elements and their gradients are zero."""
        self.extras[MASK] = kept.to(torch.bool, copy=True)
        self.set(self.values)

    def limit(self, low: float, high: float) -> None:
        """Clamp the values after each update. Checkpoints do not hold this."""
        self._slot.limits = low, high

    def forget_optimizer_state(self) -> None:
        """And the moving average."""
        self.extras.pop(AVERAGE, None)
        for state in self._sharding.optimizers.states([self._slot]):
            state.clear()

    def of(self, whole: Tensor) -> Tensor:
        """This rank's elements of a tensor of the parameter's shape."""
        if whole.shape != self.shape:
            raise ShoalError(
                f"`{self.name}` has shape {tuple(self.shape)}, not {tuple(whole.shape)}."
            )
        slot, flat = self._slot, whole.new_empty(self.shape.numel(), device=self._mesh.device)
        slot.record.shaped(flat).copy_(whole)
        return slot.part_of(flat)[slot.own].clone()

    def indices(self) -> Tensor:
        """Of this rank's elements, in the flattened parameter. No layout changes them."""
        return self.of(torch.arange(self.shape.numel(), device=self._mesh.device).view(self.shape))

    def whole(self, mine: Tensor) -> Tensor:
        """The reverse of `of`. All ranks call it together."""
        slot, as_bytes = self._slot, mine.dtype == torch.bool  # not every back end takes booleans
        flat = mine.new_empty(slot.part.numel, dtype=torch.uint8 if as_bytes else None)
        flat[slot.own] = mine
        assemble(slot.unit, flat, slot.bounds, self._mesh)
        return slot.record.shaped(slot.joined(flat, self._mesh).to(mine.dtype))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, which call it together."""
        return self._mesh.world.sum(tensor)


@contextmanager
def lend_shards(
    parameters: Iterable[Tensor], sharding: Sharding, mesh: Mesh
) -> Iterator[list[Shard]]:
    """All ranks must have agreed to this."""
    slots = sharding.custody.slots_of(parameters)
    sharding.custody.weights.stand_still()
    shards = [Shard(slot, sharding, mesh) for slot in slots]
    with torch.no_grad():
        yield shards
    if mesh.roll.meet("the end of shards", any(shard.was_set for shard in shards)):
        sharding.changed(slots)
