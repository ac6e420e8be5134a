"""Where offloaded tensors live: host memory, or a file.

Each is an ordinary CPU tensor, mapped if it is in a file, so that edits, checkpoints and the like
need know nothing of this. Training moves them through buffers on the device, in the background.
"""

import errno
import fcntl
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from shoal.comm import lane
from shoal.comm.arena import Arena
from shoal.comm.lane import Wait
from shoal.errors import ConfigError, ShoalError
from shoal.geometry import round_up

Arrival = Callable[[], Tensor]

SMALLEST = 1 << 16  # bytes; for less, a transfer is all latency


class Store:
    """In host memory. Its tensors are dense, and begin their storage."""

    def __init__(self, file: int, device: torch.device, lanes: list[lane.Lane]) -> None:
        self._arena, self._device = Arena(file), device
        self._reads, self._writes = lanes
        self._early: dict[int, Arrival] = {}  # by address, as are the next two
        self._writing: dict[int, Wait] = {}
        self._writing_before: dict[int, Wait] = {}
        self._has_moved = False
        self._pinned: set[int] = set()

    @classmethod
    def on_host(cls, device: torch.device) -> "Store":
        return cls(os.memfd_create("shoal"), device, [lane.lane_for(device) for _ in range(2)])

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        home = self._arena.empty(numel, dtype)
        self._prepare(home)
        return home

    def holds(self, tensor: object) -> bool:
        on_host = isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout == torch.strided
        return on_host and self._arena.region_of(tensor) is not None  # type: ignore[arg-type]

    def prefetch(self, home: Tensor) -> None:
        if home.data_ptr() not in self._early:
            self._early[home.data_ptr()] = self.fetch(home)

    def fetch(self, home: Tensor) -> Arrival:
        """Begin to copy it to the device. The result waits for that copy, and gives it."""
        if arrival := self._early.pop(home.data_ptr(), None):
            return arrival
        for writes in (self._writing_before, self._writing):
            writes.pop(home.data_ptr(), lambda: None)()
        flat, self._has_moved = self._read(_flat(home)), True
        return lambda: flat().as_strided(home.shape, home.stride())

    def put(self, home: Tensor, values: Tensor) -> None:
        """`values` has the strides of `home`, and must not change from now on."""
        self._early.pop(home.data_ptr(), lambda: None)()
        self._writing.pop(home.data_ptr(), lambda: None)()
        self._has_moved = True
        self._writing[home.data_ptr()] = self._write(_flat(home), _flat(values))

    def keep_up(self) -> None:
        """What was put before the last such call must have left, which bounds the buffers."""
        while self._writing_before:
            self._writing_before.popitem()[1]()
        self._writing_before, self._writing = self._writing, {}

    def settle(self) -> None:
        """Afterwards the host may read and write its tensors directly."""
        while self._early:
            self._early.popitem()[1]()
        self.keep_up()
        self.keep_up()
        if self._has_moved and self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        self._has_moved = False

    def use(self, home: Tensor) -> None:
        """The host is about to use it directly."""

    def _prepare(self, home: Tensor) -> None:
        """Torch's own pinned memory comes in powers of two, which would waste up to half of it."""
        if self._device.type == "cuda" and (address := home.data_ptr()) not in self._pinned:
            self._pinned.add(address)
            runtime, size = torch.cuda.cudart(), home.untyped_storage().nbytes()
            torch.cuda.check_error(runtime.cudaHostRegister(address, size, 0))
            weakref.finalize(self, _unpin, address, self._arena).atexit = False

    def _read(self, home: Tensor) -> Arrival:
        buffer = torch.empty_like(home, device=self._device)
        wait = self._reads.run(lambda: _copy(buffer, home))
        return lambda: wait() or buffer

    def _write(self, home: Tensor, values: Tensor) -> Wait:
        return self._writes.run(lambda: _copy(home, values))


class FileStore(Store):
    """The file has no name, so nobody else can open it, and it goes when the rank does."""

    def __init__(self, folder: Path, device: torch.device, size: int, buffers: Arena) -> None:
        self._folder, self._reserved = folder, 0
        self._in_use: Tensor | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                descriptor = os.dup(file.fileno())
        except OSError as error:
            raise ConfigError(f"Cannot keep offloaded state in {folder}: {error}") from None
        super().__init__(descriptor, device, [lane.ThreadLane() for _ in range(2)])
        with suppress(OSError):  # a file system that cannot bypass the page cache goes through it
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        self._buffers = buffers  # whole pages, as direct transfers need
        self._reserve(size)

    def use(self, home: Tensor) -> None:
        """The last one's pages go, since a limit on memory counts them too."""
        if self._in_use is not None and self._in_use.data_ptr() != home.data_ptr():
            self._arena.drop_pages(self._in_use)
        self._in_use = home

    def _prepare(self, home: Tensor) -> None:
        self._reserve(self._arena.size)

    def _reserve(self, size: int) -> None:
        """Or a full disk would show as a crash, at some later write to the mapping."""
        if size > self._reserved:
            free = shutil.disk_usage(self._folder).free
            try:
                if size - self._reserved > free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.posix_fallocate(self._arena.file, self._reserved, size - self._reserved)
            except OSError as error:
                raise ConfigError(
                    f"This rank needs {size / 2**30:.2f} GiB in {self._folder}, which has "
                    f"{free / 2**30:.2f} free ({error.strerror}). Choose another offload_dir."
                ) from None
            self._reserved = size

    def _read(self, home: Tensor) -> Arrival:
        buffer = self._buffers.empty(len(home), home.dtype)
        wait = self._reads.run(lambda: self._transfer(os.preadv, home, buffer))
        return lambda: wait() or buffer.to(self._device)

    def _write(self, home: Tensor, values: Tensor) -> Wait:
        if not (values.is_cpu and self._buffers.region_of(values) and not values.storage_offset()):
            values = self._buffers.empty(len(home), home.dtype).copy_(values)
        return self._writes.run(lambda: self._transfer(os.pwritev, home, values))

    def _transfer(self, move: Callable[..., int], home: Tensor, buffer: Tensor) -> None:
        place, room = self._arena.region_of(home), self._buffers.region_of(buffer)
        assert place and room
        size, done = round_up(home.nbytes, mmap.PAGESIZE), 0
        memory = self._buffers.view(room, torch.uint8).numpy().data
        try:
            while done < size:
                if not (count := move(self._arena.file, [memory[done:size]], place.offset + done)):
                    raise OSError(errno.EIO, "The file is shorter than it was")
                done += count
        except OSError as error:
            raise ShoalError(f"The offloaded state in {self._folder} failed: {error}") from None


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _copy(to: Tensor, source: Tensor) -> None:
    to.copy_(source, non_blocking=True)


def _unpin(address: int, mapped_until_now: Arena) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
