"""Runs and watches the rank processes, through `torch.distributed.elastic`."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.distributed import TCPStore
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shoal.errors import JobError

_LOOPBACK = "127.0.0.1"
_STORE_TIMEOUT = 600
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def _loopback_rendezvous() -> StaticTCPRendezvous:
    """Left to itself, the store listens on every interface. A bound socket also holds its port."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    rendezvous = StaticTCPRendezvous(_LOOPBACK, port, 0, 1, f"shoal-{port}", _STORE_TIMEOUT)
    rendezvous._store = TCPStore(
        _LOOPBACK, port, is_master=True, master_listen_fd=listener.detach()
    )
    return rendezvous


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Elastic takes over the signal handlers for good, and logs what Shoal reports itself."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    logging.disable(max(logging.ERROR, disabled := logging.root.manager.disable))
    try:
        yield
    finally:
        logging.disable(disabled)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)


def run_ranks(folder: Path, ranks: int) -> dict[int, int]:
    """Run the job described in `folder`. Returns the exit codes of the ranks that failed."""
    spec = WorkerSpec(
        role="shoal",
        local_world_size=ranks,
        rdzv_handler=_loopback_rendezvous(),
        entrypoint=sys.executable,
        # Elastic expands `$` in arguments, so the user's travel in the folder.
        args=("-P", str(Path(__file__).with_name("rank.py")), str(folder)),
        max_restarts=0,
    )
    with _leaving_no_trace():
        try:
            result = LocalElasticAgent(spec, DefaultLogsSpecs(str(folder / "logs"))).run()
        except SignalException as stop:
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise JobError(f"Stopped by {stop.sigval.name}.", 128 + stop.sigval) from None
    return {rank: failure.exitcode for rank, failure in result.failures.items()}
