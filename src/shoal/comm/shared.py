"""The transport between CPU ranks that share hosts: each reads its neighbours' buffers in place.

Between hosts, one rank of each relays for the others, so a part crosses to a host only once.
"""

import os
import socket
import struct
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.arena import Arena, Region
from shoal.comm.host import Host, receive
from shoal.comm.lane import Wait
from shoal.comm.transport import CACHED, LETTER_TAG, Paired, sum_into
from shoal.errors import MismatchError
from shoal.geometry import Bounds

_PLACE = struct.Struct("qqqq")  # a region's size and offset; a buffer's start in it, and bytes
_LETTER = struct.Struct("<bqq")  # a tag, and a region
_LONGEST_MESSAGE = 16384  # a socket takes this much without waiting for its reader


class Shared(Paired):
    """Buffers from `empty` are read in place. Any other tensor goes over Gloo."""

    def __init__(self, group: dist.ProcessGroup, timeout: float, host: Host, arena: Arena) -> None:
        super().__init__(group, timeout)
        on_host: dict[object, list[int]] = {}
        for rank in range(self.size):
            on_host.setdefault(host.hosts[self.ranks[rank]], []).append(rank)
        self._here = on_host[host.hosts[self.ranks[self.rank]]]
        self.shares_memory = len(on_host) == 1
        self._lines = {
            peer: host.lines[self.ranks[peer]] for peer in self._here if peer != self.rank
        }
        # The ranks elsewhere that this one relays for, and those elsewhere that relay for it.
        self._clients = [r for r in self.peers if _relay(r, self._here) == self.rank]
        self._relays = [
            _relay(self.rank, ranks) for ranks in on_host.values() if ranks is not self._here
        ]
        self._being_read: Tensor | None = None
        files = self._round(b"\0", [arena.file])[1]
        self._arenas = {self.rank: arena} | {peer: Arena(files[peer][0]) for peer in self._lines}

    @staticmethod
    def new_arena() -> Arena:
        return Arena(os.memfd_create("shoal"))

    def share(self, message: bytes, tag: int = 0) -> list[bytes]:
        if not (self.shares_memory and 0 < len(message) <= _LONGEST_MESSAGE):
            return super().share(message, tag)
        return list(self._among_neighbours(message, tag).values())

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._arenas[self.rank].empty(numel, dtype)

    def scratch(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self.empty(1 << max(numel - 1, 0).bit_length(), dtype)[:numel]  # few sizes to pool

    def sum(self, tensor: Tensor) -> Tensor:
        if not self.shares_memory:
            return super().sum(tensor)
        mine = self.scratch(tensor.numel(), tensor.dtype)
        mine.view(tensor.shape).copy_(tensor)
        buffers = self._neighbours(mine, len(mine))
        # A rank that has come to the next sum has read this one, so one round is enough.
        self._being_read = mine
        total = tensor.new_empty(tensor.shape)
        sum_into(total.view(-1), [buffers[rank] for rank in range(self.size)], add=False)
        return total

    def common(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._neighbours(self.empty(0 if self.rank else numel, dtype), numel)[0]

    def gather(self, whole: Tensor, bounds: Bounds) -> None:
        if self._arenas[self.rank].region_of(whole) is None:
            return super().gather(whole, bounds)
        self._swap(
            dict.fromkeys(self._relays, self.part(whole, bounds)),
            {client: self.part(whole, bounds, client) for client in self._clients},
        )
        buffers = self._neighbours(whole, len(whole))
        for rank in range(self.size):
            if (holder := _relay(rank, self._here)) != self.rank:
                self.part(whole, bounds, rank).copy_(self.part(buffers[holder], bounds, rank))
        self._among_neighbours(b"\0")  # nobody changes a buffer that is still being read

    def reduce(self, whole: Tensor, bounds: Bounds, into: Tensor, add: bool = False) -> None:
        if self._arenas[self.rank].region_of(whole) is None:
            return super().reduce(whole, bounds, into, add)
        buffers = self._neighbours(whole, len(whole))
        sums = {}
        for client in self._clients:
            parts = self._parts(buffers, bounds, client)
            sums[client] = torch.empty_like(parts[0], dtype=into.dtype)
            sum_into(sums[client], parts, add=False)
        received = {relay: torch.empty_like(into) for relay in self._relays}
        self._swap(sums, received)
        sum_into(into, [*self._parts(buffers, bounds, self.rank), *received.values()], add)
        self._among_neighbours(b"\0")

    def reduce_in_place(self, whole: Tensor, bounds: Bounds, dtype: torch.dtype) -> Tensor | None:
        if whole.dtype == dtype:
            self.reduce(whole, bounds, mine := self.part(whole, bounds))
            return mine
        widest = max(stop - start for start, stop in pairwise(bounds)) * dtype.itemsize
        if widest > whole.nbytes or not self.shares_memory:
            return None
        # Peers still read `whole`, so the sums wait in pieces, which fit the heap's free gaps.
        parts = self._parts(self._neighbours(whole, len(whole)), bounds, self.rank)
        pieces = list(zip(*(part.split(CACHED) for part in parts), strict=True))
        sums = [torch.empty_like(piece[0], dtype=dtype) for piece in pieces]
        for total, piece in zip(sums, pieces, strict=True):
            sum_into(total, piece, add=False)
        self.share(b"\0")
        return torch.cat(sums, out=whole.view(dtype)[: len(parts[0])])

    def send(self, peer: int, body: Tensor) -> Wait:
        if peer not in self._lines:
            return super().send(peer, body)
        region = self._arenas[self.rank].region_of(body)
        assert region is not None
        with self._with(peer):
            self._lines[peer].send(_LETTER.pack(LETTER_TAG, region.size, region.offset))
        return [body].clear  # until then its region is not used again

    def receive(self, peer: int) -> Tensor:
        if peer not in self._lines:
            return super().receive(peer)
        with self._with(peer):
            notice = receive(self._lines[peer], _LETTER.pack(LETTER_TAG, 0, 0), self.timeout)[0]
        return self._arenas[peer].view(Region(*_LETTER.unpack(notice)[1:]), torch.uint8)

    def close(self) -> None:
        self._arenas.clear()
        self._being_read = None

    def _parts(self, buffers: dict[int, Tensor], bounds: Bounds, owner: int) -> list[Tensor]:
        return [self.part(buffers[rank], bounds, owner) for rank in (self.rank, *self._lines)]

    def _neighbours(self, mine: Tensor, numel: int) -> dict[int, Tensor]:
        """The buffer of each rank of this host, once all are ready to be read."""
        region = self._arenas[self.rank].region_of(mine)
        assert region is not None
        wanted = numel * mine.itemsize
        message, buffers = (
            _PLACE.pack(region.size, region.offset, mine.storage_offset(), wanted),
            {},
        )
        for rank, place in self._among_neighbours(message).items():
            size, offset, start, theirs = _PLACE.unpack(place)
            if theirs != wanted:
                raise MismatchError(
                    f"Ranks {self.ranks[self.rank]} and {self.ranks[rank]} brought tensors of "
                    "different sizes. Ranks with one data_rank need the same batch."
                )
            if rank != self.rank:
                whole = self._arenas[rank].view(Region(size, offset), mine.dtype)
                buffers[rank] = whole[start : start + numel]
        return buffers | {self.rank: mine}

    def _among_neighbours(self, message: bytes, tag: int = 0) -> dict[int, bytes]:
        messages = self._round(bytes([tag]) + message, [])[0]
        return {rank: messages[rank][1:] for rank in self._here}

    def _round(
        self, message: bytes, files: list[int]
    ) -> tuple[dict[int, bytes], dict[int, list[int]]]:
        messages, received = {self.rank: message}, {}
        for peer, line in self._lines.items():
            with self._with(peer):
                socket.send_fds(line, [message], files)
        for peer, line in self._lines.items():
            with self._with(peer):
                messages[peer], received[peer] = receive(line, message, self.timeout)
        return messages, received


def _relay(rank: int, host: list[int]) -> int:
    """The rank of `host` that holds or sums `rank`'s part there."""
    return rank if rank in host else host[rank % len(host)]
