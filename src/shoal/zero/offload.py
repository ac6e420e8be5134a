"""The update of offloaded state: a few units at a time come to the device, and go back.

So the optimizer runs its usual kernels on its usual device, and the result is the same bit for bit.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal.comm.mesh import Mesh
from shoal.comm.roll import agreed
from shoal.config import Config
from shoal.errors import ConfigError
from shoal.kernels.allocator import available_memory, return_freed_memory
from shoal.structure import Record
from shoal.zero import store as stores
from shoal.zero.optimizers import Optimizers
from shoal.zero.store import Arrival, FileStore, Store
from shoal.zero.unit import Unit

_PARCEL = 1 << 22  # elements; smaller units travel together
# Tensors of state for each parameter. Any other optimizer is taken to have Adam's two.
STATES = {optim.SGD: 1, optim.Adagrad: 1, optim.Adafactor: 0, optim.ASGD: 1, optim.Muon: 1}


def open_store(
    units: list[Unit], owners: dict[Record, optim.Optimizer], mesh: Mesh, config: Config
) -> Store | None:
    """All ranks must have agreed to this."""
    if config.offload == "none":
        return None
    everything, size = config.offload == "all", 0
    for unit in units:
        apart = everything or unit.master_dtype != unit.dtype
        size += unit.shard_numel * unit.master_dtype.itemsize * apart
        for slot in (each for each in unit.slots if each.record.parameter.requires_grad):
            if optimizer := owners.get(slot.record):
                tensors = STATES.get(type(optimizer), 2) + everything
                size += slot.own_numel * unit.wide_dtype.itemsize * tensors
    if config.offload_dir is not None:
        return FileStore(Path(config.offload_dir).expanduser(), mesh.device, size, mesh.pool())
    reports = mesh.roll.share_json([size, available_memory()])
    for ranks in mesh.by_host():
        needed, available = sum(reports[r][0] for r in ranks), min(reports[r][1] for r in ranks)
        if needed > available:
            raise agreed(
                ConfigError(
                    f"Offloading needs {needed / 2**30:.1f} GiB of memory on rank {ranks[0]}'s "
                    f"host, which has {available / 2**30:.1f} available. Keep the state on disk, "
                    "with Config(offload_dir=...), or use more hosts."
                )
            )
    return Store.on_host(mesh.device)


class Parcels:
    def __init__(self, store: Store, optimizers: Optimizers) -> None:
        self._store, self._optimizers = store, optimizers
        self.put_away_state(optimizers.pieces, {})
        store.settle()

    def update(self, units: list[Unit], work: Callable[[list[Unit]], None]) -> None:
        """Call `work` on each parcel, while the next one arrives and the last one leaves."""
        parcels: list[list[Unit]] = [[]]
        for unit in (each for each in units if each.is_here):
            if sum(each.shard_numel for each in parcels[-1]) >= _PARCEL:
                parcels.append([])
            parcels[-1].append(unit)
        try:
            arriving = self._fetch(parcels[0])
            for parcel, following in zip(parcels, [*parcels[1:], []], strict=True):
                arrived, arriving = arriving, self._fetch(following)
                is_first = not self._optimizers.states(parcel[0].slots if parcel else ())
                self._work_on(parcel, arrived, work)
                if is_first:  # the optimizer has made its state on the heap, and that has moved
                    return_freed_memory()
                del arrived
                self._store.keep_up()
        finally:
            self._store.settle()

    def put_away_state(self, slots: Iterable[Any], homes: dict[int, Tensor]) -> None:
        """`homes` go by the id of the tensor that was fetched from each."""

        def put(values: Tensor) -> Tensor:
            dense = values.layout == torch.strided and values.nbytes >= stores.SMALLEST
            if not dense or self._store.holds(values):
                return values
            home = homes.get(id(values))
            if home is None or (home.shape, home.stride()) != (values.shape, values.stride()):
                stride = torch.empty_like(values, device="meta").stride()
                home = self._store.empty(values.numel(), values.dtype).as_strided(
                    values.shape, stride
                )
                if stride != values.stride():
                    values = torch.empty_like(values).copy_(values)
            self._store.put(home, values)
            return home

        self._map_state(slots, put)

    def _fetch(self, units: list[Unit]) -> list[tuple[Tensor, Arrival]]:
        states = self._optimizers.states(slot for unit in units for slot in unit.slots)
        tensors = tree_leaves([[(unit.master, unit.gradient) for unit in units], states])
        return [(each, self._store.fetch(each)) for each in tensors if self._store.holds(each)]

    def _work_on(
        self,
        units: list[Unit],
        arrivals: list[tuple[Tensor, Arrival]],
        work: Callable[[list[Unit]], None],
    ) -> None:
        slots = [slot for unit in units for slot in unit.slots]
        here = {id(home): arrival() for home, arrival in arrivals}
        homes = {id(here[id(home)]): home for home, _ in arrivals}

        def fetched(tensor: Any) -> Any:
            return here.get(id(tensor), tensor)

        for unit in units:
            unit.master, unit.gradient = fetched(unit.master), fetched(unit.gradient)
        self._map_state(slots, fetched)
        self._optimizers.follow_masters(slots)
        try:
            work(units)
        finally:
            for unit in units:
                unit.gradient = None
                if (home := homes.get(id(unit.master))) is not None:
                    self._store.put(home, unit.master)
                    unit.master = home
            self._optimizers.follow_masters(slots)
            self.put_away_state(slots, homes)

    def _map_state(self, slots: Iterable[Any], function: Callable[[Tensor], Tensor]) -> None:
        for state in self._optimizers.states(slots):
            state.update(tree_map_only(Tensor, function, dict(state)))
