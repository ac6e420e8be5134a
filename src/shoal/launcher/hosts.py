"""How the launchers of a job's hosts meet, and tell each other how it ended.

The host that owns the rendezvous address leads. The others keep a connection to it for as long as
the ranks run, so a failure anywhere, with its cause, reaches every host at once.
"""

import json
import os
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.distributed import TCPStore

from shoal.comm import network
from shoal.errors import ConfigError, JobError

FIRST_WAIT = 600  # seconds, for all hosts to start
RESTART_WAIT = 15  # for the hosts of a failed round to come back
# A lost host shows in a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


@dataclass(frozen=True)
class Hosts:
    """`least` to `most` hosts. A restart goes on with `least_again`."""

    least: int = 1
    most: int = 1
    least_again: int = 1
    address: str = network.LOOPBACK
    port: int = 0
    index: int | None = None  # this host's place, if they are not to be numbered as they come
    token: str = ""  # tells this job from another at the same address

    @classmethod
    def parse(cls, nnodes: str, rendezvous: str | None) -> "Hosts":
        low, colon, high = nnodes.partition(":")
        high = high if colon else low
        if not (low.isdecimal() and high.isdecimal() and 1 <= int(low) <= int(high)):
            raise ConfigError(f"--nnodes takes a number from 1, or MIN:MAX, not {nnodes!r}.")
        if int(high) == 1:
            return cls()
        address, _, port = (rendezvous or "").rpartition(":")
        if not (address and port.isdecimal() and 0 < int(port) < 2**16):
            raise ConfigError("Several hosts need --rendezvous HOST:PORT, the same on each.")
        return cls(int(low), int(high), int(low) if colon else 1, address.strip("[]"), int(port))


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.name = connection, connection.getpeername()[0]
        self.place = 0
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(vars(socket).get, _KEEP_ALIVE):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])
        self._file = connection.makefile("rb", buffering=0)

    def send(self, message: dict[str, Any]) -> None:
        with suppress(OSError):  # its reader finds out
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float) -> dict[str, Any]:
        """Empty if the other side has gone, is silent, or is no launcher."""
        with suppress(OSError, ValueError):
            self.socket.settimeout(timeout)
            if isinstance(message := json.loads(self._file.readline(1 << 20)), dict):
                return message
        return {}

    def has_news(self) -> bool:
        return bool(select.select([self.socket], [], [], 0)[0])

    def close(self) -> None:
        self._file.close()
        self.socket.close()


@dataclass
class Round:
    """One attempt at the job, on the hosts that came."""

    index: int
    count: int
    own_address: str
    store_address: str
    store: TCPStore
    lines: list[_Line]

    def failure_elsewhere(self) -> JobError | None:
        for line in [line for line in self.lines if line.has_news()]:
            news = line.receive(5)
            if news.get("done"):
                self.lines.remove(line)
                line.close()
            elif "failure" in news:
                return JobError(news["failure"], news["exit_code"])
            else:
                return JobError(f"The launcher on {line.name} has gone.")
        return None

    def end(self, failure: JobError | None) -> None:
        """The leader outlives the others, since it holds the store and passes failures on."""
        news = {"failure": str(failure), "exit_code": failure.exit_code} if failure else {"done": 1}
        for line in self.lines:
            line.send(news)
            line.close()


class Rendezvous:
    def __init__(self, hosts: Hosts, arguments: list[str]) -> None:
        self._hosts, self._rounds = hosts, 0
        # Keeps two jobs that were given one port from becoming one.
        self._job = [os.path.basename(arguments[0]), hosts.most, os.environ.get("SLURM_JOB_ID")]
        self._job = [*self._job[:2], hosts.token] if hosts.token else self._job
        self._listener: socket.socket | None = None
        if hosts.most > 1 and not hosts.index:
            try:
                resolved = str(socket.getaddrinfo(hosts.address, None)[0][4][0])
            except OSError as error:
                raise ConfigError(f"Cannot resolve {hosts.address}: {error}") from None
            # Debian resolves a host's own name to loopback, where the others could not reach it.
            own_name = network.is_loopback(resolved) and hosts.address not in (
                resolved,
                "localhost",
            )
            try:
                self._listener = network.listen("0.0.0.0" if own_name else resolved, hosts.port)
            except OSError as error:  # another host's address, or another launcher has the port
                if hosts.index == 0:
                    raise ConfigError(
                        f"The first host cannot listen at {hosts.address}:{hosts.port}: {error}. "
                        "Choose others with --master_addr and --master_port."
                    ) from None

    def next_round(self) -> Round:
        self._rounds += 1
        return self._lead() if self._listener or self._hosts.most == 1 else self._follow()

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _lead(self) -> Round:
        lines = self._gather() if self._listener else []
        address = lines[0].socket.getsockname()[0] if lines else network.LOOPBACK
        port = self._hosts.port if self._hosts.most == 1 and self._rounds == 1 else 0
        try:
            store = network.host_store(address, port)  # a new one has no stale keys
        except OSError as error:
            raise ConfigError(f"Cannot listen on port {port}: {error}") from None
        for index, line in enumerate(lines, start=1):
            line.send({"index": index, "count": len(lines) + 1, "port": store.port})
        return Round(0, len(lines) + 1, address, address, store, lines)

    def _gather(self) -> list[_Line]:
        assert self._listener is not None
        hosts, start = self._hosts, time.monotonic()
        least = hosts.least if self._rounds == 1 else hosts.least_again
        lines: list[_Line] = []
        self._listener.settimeout(0.2)
        while len(lines) + 1 < hosts.most:
            waited = time.monotonic() - start
            if len(lines) + 1 >= least and waited > RESTART_WAIT:
                break
            if waited > FIRST_WAIT:
                raise JobError(f"Only {len(lines) + 1} of {least} hosts came in {FIRST_WAIT} s.")
            with suppress(OSError):
                line = _Line(self._listener.accept()[0])
                if (greeting := line.receive(2)).get("hello") == self._job:
                    line.place = greeting.get("index") or 0
                    lines.append(line)
                else:
                    line.close()
            lines = [line for line in lines if not line.has_news()]  # it gave up waiting
        return sorted(lines, key=lambda line: line.place)

    def _follow(self) -> Round:
        place = self._hosts.address, self._hosts.port
        deadline = time.monotonic() + (FIRST_WAIT if self._rounds == 1 else RESTART_WAIT)
        while True:
            try:
                line = _Line(socket.create_connection(place, timeout=5))
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise JobError(f"Cannot reach the first host at {place[0]}: {error}") from None
                time.sleep(0.5)
        line.send({"hello": self._job, "index": self._hosts.index})
        if "port" not in (terms := line.receive(FIRST_WAIT)):
            raise JobError(f"The job at {place[0]}:{place[1]} is another one, or has ended.")
        store, own = TCPStore(line.name, terms["port"]), line.socket.getsockname()[0]
        return Round(terms["index"], terms["count"], own, line.name, store, [line])
