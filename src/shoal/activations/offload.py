"""Moves what blocks save to the host, and fetches it back one block ahead of its use.

Whole storages move, so that views of one tensor travel once and keep their strides.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from shoal.comm.lane import Lane, Wait

_SMALLEST = 1 << 16  # bytes; for less, a copy is all latency


@dataclass(eq=False)
class Moved:
    on_host: Tensor
    on_device: Tensor | None  # until it has left, and again once it is asked back
    copying: Wait | None  # it keeps the buffers alive too
    uses: int = 0

    def wait(self) -> None:
        if self.copying:
            self.copying()
        self.copying = None


@dataclass(eq=False)
class Shelf:
    """What one call of a block has saved."""

    before: "weakref.ref[Shelf] | None"
    tensors: dict[object, Moved] = field(default_factory=dict)
    is_wanted: bool = False


class Offload:
    def __init__(self, lane: Lane, device: torch.device) -> None:
        self._lane, self._device = lane, device
        self._latest: weakref.ref[Shelf] | None = None

    def new_shelf(self) -> Shelf:
        """The last block's copies may go on during this one. Those of the one before must end."""
        latest = self._latest and self._latest()
        earlier = latest and latest.before and latest.before()
        for moved in earlier.tensors.values() if earlier and not earlier.is_wanted else ():
            moved.wait()
            moved.on_device = None
        self._latest = weakref.ref(shelf := Shelf(self._latest))
        return shelf

    def takes(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or isinstance(tensor._base, nn.Parameter):
            return False
        plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_conj())
        size = min(tensor.nbytes, tensor.untyped_storage().nbytes()) if plain else -1
        return tensor.device == self._device and size >= _SMALLEST

    def put(self, shelf: Shelf, tensor: Tensor) -> Callable[[], Tensor]:
        """The result gives the tensor back."""
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), tensor._version)) not in shelf.tensors:
            source = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            on_host = torch.empty_like(source, device="cpu", pin_memory=not source.is_cpu)
            shelf.tensors[key] = Moved(on_host, source, self._copy(on_host, source))
        shelf.tensors[key].uses += 1
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return partial(self._get, shelf, shelf.tensors[key], tensor.dtype, view)

    def _get(
        self, shelf: Shelf, moved: Moved, dtype: torch.dtype, view: tuple[object, ...]
    ) -> Tensor:
        for each in (shelf, shelf.before and shelf.before()):
            if each and not each.is_wanted:
                each.is_wanted = True
                for item in reversed(each.tensors.values()):
                    self._fetch(item)
        fetched = self._fetch(moved)
        moved.wait()
        moved.uses -= 1
        moved.on_device = fetched if moved.uses > 0 else None
        return fetched.new_empty(0, dtype=dtype).set_(fetched.untyped_storage(), *view)  # type: ignore[call-overload]

    def _fetch(self, moved: Moved) -> Tensor:
        if moved.on_device is None:
            moved.on_device = torch.empty_like(moved.on_host, device=self._device)
            moved.copying = self._copy(moved.on_device, moved.on_host)
        return moved.on_device

    def _copy(self, to: Tensor, source: Tensor) -> Wait:
        def copy() -> None:
            to.copy_(source, non_blocking=True)
            for tensor in (to, source):
                if not tensor.is_cpu:  # a graph may be dropped while its copies are under way
                    tensor.record_stream(torch.accelerator.current_stream())

        return self._lane.run(copy)
