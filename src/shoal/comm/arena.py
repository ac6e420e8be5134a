"""Buffers in a file, which the other ranks of a host can map, or which lies on a disk.

Shared memory is anonymous (memfd), so nothing outlives the job and /dev/shm's size is no limit.
"""

import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, order=True)
class Region:
    size: int
    offset: int


class _Mapping:
    """Python's own mmap keeps a descriptor open for each mapping, and a job has thousands."""

    def __init__(self, file: int, region: Region) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        size, access = ctypes.c_size_t(region.size), mmap.PROT_READ | mmap.PROT_WRITE
        offset = ctypes.c_int64(region.offset)
        self.address: int = libc.mmap(None, size, access, mmap.MAP_SHARED, file, offset)
        if self.address == ctypes.c_void_p(-1).value:
            raise MemoryError(f"Cannot map {region.size} bytes: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(self.address), size).atexit = False


class Arena:
    """One rank's file, as that rank or another one sees it."""

    def __init__(self, file: int) -> None:
        self.file = file
        self._mappings: dict[Region, _Mapping] = {}
        self._lent: dict[int, Region] = {}  # by address
        self._free: list[Region] = []
        self.size = 0
        weakref.finalize(self, os.close, file)

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A buffer whose region is used again once the last tensor on it has gone."""
        size = mmap.PAGESIZE * (numel * dtype.itemsize // mmap.PAGESIZE + 1)
        region = min((free for free in self._free if size <= free.size <= 4 * size), default=None)
        if region is None:
            region = Region(size, self.size)
            self.size += size
            os.ftruncate(self.file, max(self.size, os.fstat(self.file).st_size))
        else:
            self._free.remove(region)
        memory = self._memory(region)
        weakref.finalize(memory, self._free.append, region).atexit = False
        self._lent[ctypes.addressof(memory)] = region
        return torch.frombuffer(memory, dtype=dtype)[:numel]

    def view(self, region: Region, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(self._memory(region), dtype=dtype)

    def region_of(self, tensor: Tensor) -> Region | None:
        """Where a buffer from `empty` lies. None for any other tensor."""
        region = self._lent.get(tensor.untyped_storage().data_ptr())
        return region if region and region.size == tensor.untyped_storage().nbytes() else None

    def drop_pages(self, tensor: Tensor) -> None:
        """Write them to the file, and free the memory that they take."""
        if region := self.region_of(tensor):
            address, size = self._mappings[region].address, ctypes.c_size_t(region.size)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address), size, mmap.MADV_DONTNEED)
            os.fdatasync(self.file)
            os.posix_fadvise(self.file, region.offset, region.size, os.POSIX_FADV_DONTNEED)

    def _memory(self, region: Region) -> ctypes.Array[ctypes.c_char]:
        if region not in self._mappings:
            self._mappings[region] = _Mapping(self.file, region)
        memory = (ctypes.c_char * region.size).from_address(self._mappings[region].address)
        memory.mapping = self._mappings[region]  # type: ignore[attr-defined]  # keeps it mapped
        return memory
