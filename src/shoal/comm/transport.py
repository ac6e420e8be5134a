"""The exchanges that everything else is built from, and their `torch.distributed` forms."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.arena import Arena
from shoal.comm.lane import Wait
from shoal.errors import PeerError, PeerLeftError
from shoal.geometry import Bounds, even_bounds, single_owner

CACHED = 1 << 19  # elements that are summed at a time, so that they stay in the cache
LETTER_TAG = 2
_RECEIVED = 1 << 21  # elements that are received at a time, which bounds the scratch memory


class Transport(ABC):
    """Exchanges among a group of ranks. Every rank of the group makes the same calls in order.

    Buffers are flat, and `bounds` says which rank owns which part of one.
    """

    shares_memory = False  # whether `common` works
    pool: Arena | None = None  # for private buffers

    def __init__(self, ranks: Sequence[int], device: torch.device) -> None:
        self.ranks = list(ranks)
        self.rank = self.ranks.index(dist.get_rank())
        self.size = len(self.ranks)
        self.device = device
        self.peers = [rank for rank in range(self.size) if rank != self.rank]

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A buffer that this transport exchanges at full speed."""
        if self.pool:
            return self.pool.empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.device)

    def scratch(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Like `empty`, for sizes that keep changing."""
        return self.empty(numel, dtype)

    def common(self, numel: int, dtype: torch.dtype) -> Tensor:
        """One buffer that every rank sees."""
        assert self.size == 1
        return self.empty(numel, dtype)

    @abstractmethod
    def gather(self, whole: Tensor, bounds: Bounds) -> None:
        """Fill in the other ranks' parts of `whole`."""

    @abstractmethod
    def reduce(self, whole: Tensor, bounds: Bounds, into: Tensor, add: bool = False) -> None:
        """Sum this rank's part of every rank's `whole`, in the dtype of `into`."""

    def reduce_in_place(self, whole: Tensor, bounds: Bounds, dtype: torch.dtype) -> Tensor | None:
        """Like `reduce`, into the memory of `whole`. None if the transport cannot."""
        return None

    def all_reduce(self, whole: Tensor, into: Tensor | None = None) -> None:
        """In place, or in the dtype of `into`."""
        into, bounds = whole if into is None else into, even_bounds(whole.numel(), self.size)
        self.reduce(whole, bounds, self.part(into, bounds))
        self.gather(into, bounds)

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, as a new tensor with the same bits on each."""
        total = tensor.clone(memory_format=torch.contiguous_format)
        self.all_reduce(total.view(-1))
        return total

    def broadcast(self, whole: Tensor, source: int = 0) -> None:
        self.gather(whole, single_owner(whole.numel(), self.size, source))

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Let go of the memory behind `empty` and `common`."""

    def part(self, whole: Tensor, bounds: Bounds, rank: int | None = None) -> Tensor:
        rank = self.rank if rank is None else rank
        return whole[bounds[rank] : bounds[rank + 1]]


def sum_into(into: Tensor, parts: Sequence[Tensor], add: bool) -> None:
    """Sum in the order given. The first part may be `into` itself."""
    for out, first, *rest in zip(*(each.split(CACHED) for each in (into, *parts)), strict=True):
        if add:
            out.add_(first)
        elif rest and first.dtype == out.dtype:
            torch.add(first, rest.pop(0), out=out)
        else:
            out.copy_(first)
        for part in rest:
            out.add_(part)


class Alone(Transport):
    """A group of one."""

    shares_memory = True

    def gather(self, whole: Tensor, bounds: Bounds) -> None:
        pass

    def reduce(self, whole: Tensor, bounds: Bounds, into: Tensor, add: bool = False) -> None:
        (into.add_ if add else into.copy_)(whole)

    def reduce_in_place(self, whole: Tensor, bounds: Bounds, dtype: torch.dtype) -> Tensor | None:
        return whole if whole.dtype == dtype else None


class Paired(Transport):
    """Gloo, by paired sends and receives: three times as fast as its own flat collectives."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        super().__init__(dist.get_process_group_ranks(group), torch.device("cpu"))
        self.timeout = timeout
        self._group = group

    def share(self, message: bytes, tag: int = 0) -> list[bytes]:
        """Every rank's message, all of one length, in log2(size) rounds (Bruck's algorithm).

        Messages with different tags are never taken for each other.
        """
        if not message:
            return [b""] * self.size
        rows = torch.empty(self.size, len(message), dtype=torch.uint8, device=self.device)
        rows[0] = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        known = 1  # row i is the message of the rank i places after this one
        while known < self.size:
            count = min(known, self.size - known)
            self._swap(
                {(self.rank - known) % self.size: rows[:count]},
                {(self.rank + known) % self.size: rows[known : known + count]},
                tag,
            )
            known += count
        table = rows.numpy()
        return [table[rank - self.rank].tobytes() for rank in range(self.size)]

    def collect(self, message: bytes, tag: int, at: Sequence[int]) -> list[bytes]:
        """Every rank's message, of any length, on the ranks `at`. Nothing on the others."""
        lengths = map(int.from_bytes, Paired.share(self, len(message).to_bytes(8), tag))
        rooms = [bytearray(length) if self.rank in at else bytearray() for length in lengths]
        rooms[self.rank] = bytearray(message)
        tensors = [torch.from_numpy(np.frombuffer(room, np.uint8)) for room in rooms]
        sends = {peer: tensors[self.rank] for peer in at if peer != self.rank}
        self._swap(sends, {peer: tensors[peer] for peer in self.peers}, tag)
        return list(map(bytes, rooms)) if self.rank in at else []

    def gather(self, whole: Tensor, bounds: Bounds) -> None:
        self._swap(
            dict.fromkeys(self.peers, self.part(whole, bounds)),
            {peer: self.part(whole, bounds, peer) for peer in self.peers},
        )

    def reduce(self, whole: Tensor, bounds: Bounds, into: Tensor, add: bool = False) -> None:
        parts = [self.part(whole, bounds, rank) for rank in range(self.size)]
        for start in range(0, max(map(len, parts)), _RECEIVED):
            window = slice(start, start + _RECEIVED)
            mine = parts[self.rank][window]
            received = {peer: torch.empty_like(mine) for peer in self.peers}
            self._swap({peer: parts[peer][window] for peer in self.peers}, received)
            sum_into(into[window], [mine, *received.values()], add)

    def send(self, peer: int, body: Tensor) -> Wait:
        """Bytes from `empty`. Call the result once `peer` is known to have received them."""
        parts = (torch.tensor([len(body)], device="cpu"), body)
        with self._with(peer):
            works = [(peer, self._group.send([part], peer, LETTER_TAG)) for part in parts]
        return partial(self._finish, works)

    def receive(self, peer: int) -> Tensor:
        """The next bytes that `peer` has sent. They may be its own buffer, so copy them."""
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        self._swap({}, {peer: length}, LETTER_TAG)
        body = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._swap({}, {peer: body}, LETTER_TAG)
        return body

    def _swap(self, sends: dict[int, Tensor], receives: dict[int, Tensor], tag: int = 0) -> None:
        works: list[tuple[int, dist.Work]] = []
        for start, tensors in ((self._group.recv, receives), (self._group.send, sends)):
            for peer, tensor in tensors.items():
                if tensor.numel():
                    with self._with(peer):
                        works.append((peer, start([tensor], peer, tag)))
        self._finish(works)

    def _finish(self, works: list[tuple[int, dist.Work]]) -> None:
        for peer, work in works:
            with self._with(peer):
                work.wait(timedelta(seconds=self.timeout))

    @contextmanager
    def _with(self, peer: int) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, ConnectionError) as error:
            raise self._lost(peer, timed_out=isinstance(error, TimeoutError)) from None
        except RuntimeError as error:
            raise self._lost(peer, timed_out="Timed out" in str(error)) from error

    def _lost(self, peer: int, timed_out: bool) -> PeerError:
        if timed_out:
            return PeerError(
                f"Rank {self.ranks[peer]} did not answer within {self.timeout:g} s. If it is only "
                "slow, raise Config(timeout=...)."
            )
        return PeerLeftError(f"Rank {self.ranks[peer]} has left the job, or failed in an exchange.")


class Native(Transport):
    """The back end's own collectives, which are the right ones on GPUs."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(dist.get_process_group_ranks(group), device)
        self._group = group

    def gather(self, whole: Tensor, bounds: Bounds) -> None:
        if _is_even(bounds):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(whole, self.part(whole, bounds), group=self._group)
            return
        for rank in _owners(bounds):
            dist.broadcast(self.part(whole, bounds, rank), self.ranks[rank], self._group)

    def reduce(self, whole: Tensor, bounds: Bounds, into: Tensor, add: bool = False) -> None:
        wide = whole.to(into.dtype)
        if _is_even(bounds):
            total = torch.empty_like(into) if add else into
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            scatter(total, wide, group=self._group)
        else:
            total = self.part(wide, bounds)
            for rank in _owners(bounds):
                dist.reduce(self.part(wide, bounds, rank), self.ranks[rank], group=self._group)
        if total is not into:
            (into.add_ if add else into.copy_)(total)

    def all_reduce(self, whole: Tensor, into: Tensor | None = None) -> None:
        dist.all_reduce(whole if into is None else into.copy_(whole), group=self._group)


def _is_even(bounds: Bounds) -> bool:
    return bounds[-1] > 0 and len({stop - start for start, stop in pairwise(bounds)}) == 1


def _owners(bounds: Bounds) -> list[int]:
    return [rank for rank, (start, stop) in enumerate(pairwise(bounds)) if stop > start]
