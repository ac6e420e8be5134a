"""The groups of ranks that an engine works in, each with the transport that suits it."""

import copy
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from shoal.comm import lane
from shoal.comm.arena import Arena
from shoal.comm.host import Host
from shoal.comm.post import Post
from shoal.comm.roll import Register, Roll, agreed
from shoal.comm.shared import Shared
from shoal.comm.transport import Alone, Native, Paired, Transport
from shoal.comm.watchdog import start_watchdog
from shoal.config import Config
from shoal.errors import ConfigError

_A_DAY = 86400
Partition = tuple[tuple[int, ...], ...]


class _Links:
    """Connections are slow to make and hold no tensors, so they last as long as the world."""

    def __init__(self) -> None:
        self.groups: dict[tuple[str, Partition], dist.ProcessGroup] = {}
        self.roll_calls: dict[str, Paired] = {}  # by Config.transport
        self.register = Register()
        self.host: Host | None = None


_LINKS: weakref.WeakKeyDictionary[object, _Links] = weakref.WeakKeyDictionary()


class Mesh:
    """The ranks form a grid: pipeline rank, then replica, then shard, then tensor rank.

    `shards` divide one copy of a stage between them, and `replicas` joins their equal shards.
    """

    world: Transport
    pipeline: Transport
    shards: Transport
    replicas: Transport
    tensor: Transport
    section: Paired | None  # all the ranks with this pipeline rank, if there are several

    def __init__(self, config: Config, device: torch.device) -> None:
        self.device = device
        self.lane = lane.lane_for(device)
        self._config = config
        self._links = _LINKS.setdefault(dist.group.WORLD, _Links())
        self._arena: Arena | None = None
        self._made: list[Transport] = []
        self._in_use: list[Transport] = []  # for tensors, and by the main thread alone
        self._backend = (
            "gloo" if device.type == "cpu" else dist.get_default_backend_for_device(device)
        )
        self._world: Partition = (tuple(range(dist.get_world_size())),)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        for kind in self._links.roll_calls:  # some rank may still need an earlier engine served
            self._roll(kind).meet("Engine()")
        self.line = Paired(self._group("gloo", self._world), config.timeout)
        # This one option decides where the roll call is held, so it cannot wait for one.
        if len(set(self.line.share(config.transport[0].encode()))) > 1:
            raise ConfigError("Config(transport=...) differs between the ranks.")
        if self._links.host is None and self.size > 1:
            self._links.host = Host(self.rank, self.line.share)
            links = weakref.ref(self._links)  # the thread must not keep groups alive at exit
            start_watchdog(
                self.rank,
                self._links.host.hosts,
                self.line.share,
                lambda: alive.register.waiting if (alive := links()) else "",
            )
        # For background threads. A slow disk is no fault, and the watchdog sees a frozen rank.
        self.side_line = Paired(self._group("gloo", self._world, "side"), _A_DAY)
        if config.transport not in self._links.roll_calls:
            self._links.roll_calls[config.transport] = self._on_cpu(self._world)
            self._arena, self._made = None, []  # that one stays empty, so it costs nothing to keep
        self.roll = self._roll(config.transport)

    def divide(self) -> None:
        """Form the groups. Call it once the ranks are known to have the same config."""
        stages, width = self._config.pipeline, self._config.tensor
        if self.device.type == "cuda":  # NCCL refuses ranks that share a GPU
            uuids = self.roll.share_json(str(torch.cuda.get_device_properties(self.device).uuid))
            self._backend = self._backend if len(set(uuids)) == self.size else "gloo"
        self._require_share("pipeline", stages, self.size)
        self._require_share("tensor", width, self.size // stages)
        self.data_rank, self.data_size = self._config.data_place(self.rank, self.size)
        replicas = self.data_size if self._config.zero == 0 else self._config.replicas
        self._require_share("replicas", replicas, self.data_size)
        self._grid = np.arange(self.size).reshape(stages, replicas, -1, width)
        self.data_twins = _along(self._grid, 0, 3)  # for each data rank, the ranks that have it
        self.world = self._transport(self._world)
        self.pipeline, self.replicas, self.shards, self.tensor = (
            self._transport(_along(self._grid, axis)) for axis in range(4)
        )
        apart = 1 < stages < self.size
        self.section = self._on_cpu(_along(self._grid, 1, 2, 3)) if apart else None

    def across(self, holders: tuple[int, ...]) -> Transport | None:
        """Joins equal shards on these pipeline ranks. All ranks call it; the others get None."""
        partition = _along(self._grid[list(holders)], 0)
        if self.pipeline.rank in holders:
            return self._transport(partition)
        self._group(self._backend, partition)
        return None

    def data(self) -> Transport:
        """Joins the ranks that differ only in their data. All ranks call it."""
        return self._transport(_along(self._grid, 1, 2))

    def from_first_twin(self, message: bytes) -> bytes:
        """The message of the first rank with this data rank. No rank hears from all the others."""
        body = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(self.device)
        for group in (self.tensor, self.pipeline):
            group.broadcast(length := torch.tensor([len(body)], device=self.device))
            body = body.new_empty(int(length)) if group.rank else body
            group.broadcast(body)
        return body.cpu().numpy().tobytes()

    def pool(self) -> Arena:
        """Buffers in whole pages, which gradients' exchanges then use too: a heap would fray."""
        pool = Shared.new_arena()
        self.shards.pool = self.replicas.pool = pool if self.device.type == "cpu" else None
        return pool

    def by_host(self) -> list[list[int]]:
        hosts = self._links.host.hosts if self._links.host else [None]
        ranks: dict[object, list[int]] = {}
        for rank, host in enumerate(hosts):
            ranks.setdefault(host, []).append(rank)
        return list(ranks.values())

    def first_of(self, pipeline_rank: int) -> int:
        return int(self._grid[pipeline_rank].min())

    def post(self, apart: bool = False) -> Post:
        """`apart`: tensors go by the back end, as they do on GPUs, and their notes by the host."""
        apart |= self._backend != "gloo"
        groups, size = {}, self.pipeline.size
        neighbours = {(rank, (rank + step) % size) for rank in range(size) for step in (1, -1)}
        for pair in sorted(neighbours) if apart else ():
            partition = _along(self._grid[sorted(pair)], 0)
            group = self._group(self._backend, partition, f"from {pair[0]}")
            if self.pipeline.rank in pair:
                groups[pair] = group
        return Post(self._on_cpu(_along(self._grid, 0)), groups, self.device)

    def exchanges(self) -> list[tuple[object, str]]:
        names = ("gather", "reduce", "reduce_in_place", "all_reduce", "sum")
        return [(each, name) for each in self._in_use if each.size > 1 for name in names]

    def waits(self) -> list[tuple[object, str]]:
        shared = [(each, "_round") for each in self._in_use if isinstance(each, Shared)]
        return [(self.roll, "share"), *shared]

    def close(self) -> None:
        for transport in self._made:
            transport.close()
        self._arena = self.shards.pool = self.replicas.pool = None

    def _require_share(self, option: str, parts: int, ranks: int) -> None:
        if ranks % parts:
            hint = " Start more, as with `shoal run -n`." * (ranks < parts)
            whose = " that the other options leave" * (ranks < self.size)
            raise agreed(
                ConfigError(
                    f"Config({option}={parts}) does not divide the {ranks} "
                    f"rank{'s' * (ranks > 1)}{whose}.{hint}"
                )
            )

    def _roll(self, kind: str) -> Roll:
        transport = copy.copy(self._links.roll_calls[kind])
        transport.timeout = self._config.timeout
        return Roll(transport, self._links.register)

    def _transport(self, partition: Partition) -> Transport:
        self._in_use.append(transport := self._new_transport(partition))
        return transport

    def _new_transport(self, partition: Partition) -> Transport:
        if len(partition[0]) == 1:
            return Alone([self.rank], self.device)
        if self.device.type != "cpu":
            return Native(self._group(self._backend, partition), self.device)
        return self._on_cpu(partition)

    def _on_cpu(self, partition: Partition) -> Paired:
        group, timeout = self._group("gloo", partition), self._config.timeout
        host = self._links.host
        # All groups alike, since replicas must take the same steps.
        if self._config.transport == "auto" and host and all(map(host.joins_any, partition)):
            self._arena = self._arena or Shared.new_arena()
            self._made.append(shared := Shared(group, timeout, host, self._arena))
            return shared
        return Paired(group, timeout)

    def _group(self, backend: str, partition: Partition, use: str = "") -> dist.ProcessGroup:
        if (backend + use, partition) not in self._links.groups:
            with _polite_threads():
                self._links.groups[backend + use, partition] = dist.new_subgroups_by_enumeration(
                    [list(ranks) for ranks in partition],
                    timeout=timedelta(seconds=self._config.timeout),
                    backend=backend,
                )[0]
        return self._links.groups[backend + use, partition]


def _along(grid: np.ndarray, *axes: int) -> Partition:
    """The groups of ranks that differ only on these axes."""
    rows = np.moveaxis(grid, axes, range(-len(axes), 0))
    return tuple(map(tuple, rows.reshape(-1, math.prod(rows.shape[-len(axes) :])).tolist()))


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Keep the socket thread of a new Gloo group from pre-empting the rank's own.

    It spins on a lock that the rank holds while sending, and on a busy core that costs a whole
    time slice: 2 ms for a message of 100 bytes.
    """
    tasks = Path("/proc/self/task")
    before = set(tasks.glob("*"))
    yield
    for thread in set(tasks.glob("*")) - before:
        with suppress(OSError):  # the thread has ended, or the sandbox forbids it
            if "gloo" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
