"""Ends the job when a rank is frozen or cut off, which no exchange can tell from a slow one.

Each rank's thread sends a pulse to the next rank in a ring, and listens for the one before. The
rank that hears nothing exits, since its own thread may be stuck in a call that cannot be
interrupted. The others then lose their connections to it.
"""

import atexit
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

import psutil

from shoal.comm import network

SILENCE = 25  # pulses missed, one a second; counted, so that suspending a whole job is harmless
_CONNECT_TIMEOUT = 5.0


def start_watchdog(rank: int, hosts: list[object], share: Callable[[bytes], list[bytes]]) -> None:
    """Every rank calls this. Where the ring cannot be closed, nobody is watched."""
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
    verdict = (
        f"Rank {watched} on {name} has shown no sign of life for {SILENCE} s: it is frozen, or its "
        "host or the network to it is down."
    )
    lines = outgoing, incoming, verdict, pid if hosts[watched] == hosts[rank] else None
    threading.Thread(target=_watch, args=lines, name="shoal-watchdog", daemon=True).start()
    if outgoing is not None:
        atexit.register(outgoing.close)  # a rank that has left is not frozen


def _address() -> str:
    with suppress(OSError):
        return network.address_toward(os.environ.get("MASTER_ADDR", socket.gethostname()))
    return network.LOOPBACK


def _watch(
    outgoing: socket.socket | None, incoming: socket.socket | None, verdict: str, pid: int | None
) -> None:
    missed, work = 0, None
    while missed < SILENCE:
        if outgoing is not None:
            with suppress(OSError):
                outgoing.send(b"\0")
        time.sleep(1)
        if incoming is not None:
            try:
                incoming.setblocking(False)
                incoming, missed = incoming if incoming.recv(4096) else None, 0
            except BlockingIOError:
                missed += work == (work := _work_done(pid))
            except OSError:
                incoming = None
    _end(verdict)


def _work_done(pid: int | None) -> object:
    """A long call that holds the GIL stops the pulse too, but this goes on changing."""
    with suppress(psutil.Error):
        if pid is not None:
            process = psutil.Process(pid)
            return process.cpu_times()[:2], getattr(process, "io_counters", tuple)()
    return None


def _end(verdict: str) -> None:
    message = f"shoal.errors.PeerError: {verdict}"
    try:
        Path(os.environ["SHOAL_VERDICT_FILE"]).write_text(message)  # the launcher shows it once
    except (KeyError, OSError):
        print(message, file=sys.stderr, flush=True)
    os._exit(1)
