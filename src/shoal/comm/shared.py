"""The transport between CPU ranks of one host: each reads the others' buffers in place."""

import os
import socket
import struct
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.arena import Arena, Region
from shoal.comm.host import Host, receive
from shoal.comm.transport import CACHED, Paired, sum_into
from shoal.geometry import Bounds

_PLACE = struct.Struct("qqq")  # a region's size and offset, and a buffer's start within it
_LONGEST_MESSAGE = 16384  # a socket takes this much without waiting for its reader


class Shared(Paired):
    """Buffers from `empty` are read in place. Any other tensor goes over Gloo."""

    shares_memory = True

    def __init__(self, group: dist.ProcessGroup, timeout: float, host: Host, arena: Arena) -> None:
        super().__init__(group, timeout)
        self._lines = {peer: host.lines[self.ranks[peer]] for peer in self.peers}
        files = self._round(b"\0", [arena.file])[1]
        self._arenas = {self.rank: arena} | {peer: Arena(files[peer][0]) for peer in self.peers}

    @staticmethod
    def new_arena() -> Arena:
        return Arena(os.memfd_create("shoal"))

    def share(self, message: bytes, tag: int = 0) -> list[bytes]:
        if not 0 < len(message) <= _LONGEST_MESSAGE:
            return super().share(message, tag)
        return [each[1:] for each in self._round(bytes([tag]) + message, [])[0]]

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._arenas[self.rank].empty(numel, dtype)

    def common(self, numel: int, dtype: torch.dtype) -> Tensor:
        buffers = self._everyones(self.empty(0 if self.rank else numel, dtype), numel)
        assert buffers is not None
        return buffers[0]

    def gather(self, whole: Tensor, bounds: Bounds) -> None:
        if (buffers := self._everyones(whole, len(whole))) is None:
            return super().gather(whole, bounds)
        for peer in self.peers:
            self.part(whole, bounds, peer).copy_(self.part(buffers[peer], bounds, peer))
        self.share(b"\0")  # nobody changes a buffer that is still being read

    def reduce(self, whole: Tensor, bounds: Bounds, into: Tensor, add: bool = False) -> None:
        if (buffers := self._everyones(whole, len(whole))) is None:
            return super().reduce(whole, bounds, into, add)
        sum_into(into, self._my_parts(buffers, bounds), add)
        self.share(b"\0")

    def reduce_in_place(self, whole: Tensor, bounds: Bounds, dtype: torch.dtype) -> Tensor | None:
        if whole.dtype == dtype:
            self.reduce(whole, bounds, mine := self.part(whole, bounds))
            return mine
        widest = max(stop - start for start, stop in pairwise(bounds)) * dtype.itemsize
        if widest > whole.nbytes or (buffers := self._everyones(whole, len(whole))) is None:
            return None
        # Peers still read `whole`, so the sums wait in pieces, which fit the heap's free gaps.
        parts = self._my_parts(buffers, bounds)
        pieces = list(zip(*(part.split(CACHED) for part in parts), strict=True))
        sums = [torch.empty_like(piece[0], dtype=dtype) for piece in pieces]
        for total, piece in zip(sums, pieces, strict=True):
            sum_into(total, piece, add=False)
        self.share(b"\0")
        return torch.cat(sums, out=whole.view(dtype)[: len(parts[0])])

    def _my_parts(self, buffers: list[Tensor], bounds: Bounds) -> list[Tensor]:
        return [self.part(buffers[rank], bounds) for rank in (self.rank, *self.peers)]

    def close(self) -> None:
        self._arenas.clear()

    def _everyones(self, mine: Tensor, numel: int) -> list[Tensor] | None:
        """Each rank's buffer, ready to be read. None if one of them is not in shared memory."""
        region = self._arenas[self.rank].region_of(mine) or Region(0, 0)
        message = _PLACE.pack(region.size, region.offset, mine.storage_offset())
        places = [_PLACE.unpack(place) for place in self.share(message)]
        if not all(size for size, _, _ in places):
            return None
        return [
            self._arenas[rank].view(Region(size, offset), mine.dtype)[start : start + numel]
            if rank != self.rank
            else mine
            for rank, (size, offset, start) in enumerate(places)
        ]

    def _round(self, message: bytes, files: list[int]) -> tuple[list[bytes], dict[int, list[int]]]:
        messages, received, peer = [message] * self.size, {}, self.rank
        try:
            for peer in self.peers:
                socket.send_fds(self._lines[peer], [message], files)
            for peer in self.peers:
                messages[peer], received[peer] = receive(self._lines[peer], message, self.timeout)
        except (TimeoutError, ConnectionError) as error:
            raise self.lost(peer, timed_out=isinstance(error, TimeoutError)) from None
        return messages, received
