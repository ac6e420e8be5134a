"""Ends the job when a rank is frozen or cut off, which no exchange can tell from a slow one.

Each rank's thread sends a pulse to the next rank in a ring, and listens for the one before. The
rank that hears nothing exits, since its own thread may be stuck in a call that cannot be
interrupted. The others then lose their connections to it. The same ends a stalemate between a roll
call and the script's own barrier, as in `if rank == 0: engine.save(...)` with a barrier after it.
"""

import atexit
import inspect
import json
import os
import secrets
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch.distributed as dist

from shoal.comm import network

SILENCE = 25  # pulses missed, one a second; counted, so that suspending a whole job is harmless
_STALEMATE = 5  # pulses, with one rank in a roll call and its neighbour in a barrier
_CONNECT_TIMEOUT = 5.0


class _Neighbour(NamedTuple):
    rank: int
    host: str
    pid: int | None  # if it is on this host


def start_watchdog(
    rank: int,
    hosts: list[object],
    share: Callable[[bytes], list[bytes]],
    waiting: Callable[[], str],
) -> None:
    """Every rank calls this. `waiting` names the roll call that this rank is in, if any."""
    address = network.LOOPBACK if len(set(hosts)) == 1 else _address()
    with network.listen(address) as listener:
        token = secrets.token_hex(16)
        mine = [address, listener.getsockname()[1], token, socket.gethostname(), os.getpid()]
        everyones = [json.loads(each) for each in share(json.dumps(mine).encode().ljust(512))]
        *following, their_token, _, _ = everyones[(rank + 1) % len(hosts)]
        outgoing = incoming = None
        with suppress(OSError):
            outgoing = socket.create_connection(tuple(following), _CONNECT_TIMEOUT)
            outgoing.sendall(their_token.encode())
        listener.settimeout(2 * _CONNECT_TIMEOUT)
        with suppress(OSError):
            while incoming is None:
                line = listener.accept()[0]
                line.settimeout(_CONNECT_TIMEOUT)
                incoming = line if line.recv(len(token)) == token.encode() else None
    watched = (rank - 1) % len(hosts)
    if incoming is None:
        warnings.warn(
            f"Rank {watched} cannot reach rank {rank}'s watchdog, and is not watched.", stacklevel=2
        )
    name, pid = everyones[watched][3:]
    neighbour = _Neighbour(watched, name, pid if hosts[watched] == hosts[rank] else None)
    lines = (
        outgoing,
        incoming,
        neighbour,
        lambda: f"rank {rank}: {call}" if (call := waiting()) else "",
    )
    threading.Thread(target=_watch, args=lines, name="shoal-watchdog", daemon=True).start()
    if outgoing is not None:
        atexit.register(outgoing.close)  # a rank that has left is not frozen


def _address() -> str:
    with suppress(OSError):
        return network.address_toward(os.environ.get("MASTER_ADDR", socket.gethostname()))
    return network.LOOPBACK


def _watch(
    outgoing: socket.socket | None,
    incoming: socket.socket | None,
    neighbour: _Neighbour,
    waiting: Callable[[], str],
) -> None:
    missed, stuck, work = 0, 0, None
    while missed < SILENCE and stuck < _STALEMATE:
        if outgoing is not None:
            with suppress(OSError):
                outgoing.send(bytes([_in_barrier()]))
        time.sleep(1)
        if incoming is not None:
            try:
                incoming.setblocking(False)
                pulses = incoming.recv(4096)
            except BlockingIOError:
                missed += work == (work := _work_done(neighbour.pid))
                continue
            except OSError:
                pulses = b""
            incoming, missed = incoming if pulses else None, 0
            stuck = stuck + 1 if pulses.endswith(b"\1") and waiting() else 0
    if missed:
        _end(
            f"PeerError: Rank {neighbour.rank} on {neighbour.host} has shown no sign of life for "
            f"{SILENCE} s: it is frozen, or its host or the network to it is down."
        )
    _end(
        f"MismatchError: The ranks are in different calls ({waiting()}; rank {neighbour.rank}: "
        "torch.distributed.barrier). Every rank must make the first of these; or, to read weights "
        "on one rank, do so inside engine.gathered()."
    )


def _in_barrier() -> bool:
    """Whether this rank waits for all others where the roll call cannot reach it."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    barrier = inspect.unwrap(dist.barrier).__code__
    return (
        frame is not None
        and frame.f_code is barrier
        and frame.f_locals["group"] in (None, dist.group.WORLD)
    )


def _work_done(pid: int | None) -> object:
    """A long call that holds the GIL stops the pulse too, but this goes on changing."""
    with suppress(psutil.Error):
        if pid is not None:
            process = psutil.Process(pid)
            return process.cpu_times()[:2], getattr(process, "io_counters", tuple)()
    return None


def _end(verdict: str) -> None:
    message = f"shoal.errors.{verdict}"
    try:
        Path(os.environ["SHOAL_VERDICT_FILE"]).write_text(message)  # the launcher shows it once
    except (KeyError, OSError):
        print(message, file=sys.stderr, flush=True)
    os._exit(1)
