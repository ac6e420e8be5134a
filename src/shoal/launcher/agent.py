"""Runs and watches this host's rank processes, through `torch.distributed.elastic`."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shoal.errors import JobError
from shoal.launcher.failures import first_failure, memory_kills
from shoal.launcher.hosts import Round

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_TIME_TO_SAVE = 600  # seconds, after SIGTERM
_TIME_TO_LEAVE = 2  # after anything else


class _Agent(LocalElasticAgent):
    """Elastic gives survivors 30 s and one SIGTERM, which Shoal's ranks take as a cue to save."""

    failure: JobError | None = None

    def __init__(self, spec: WorkerSpec, folder: Path, round_: Round) -> None:
        super().__init__(spec, DefaultLogsSpecs(str(folder / "logs")))
        self._folder, self._round = folder, round_
        self._memory_kills = memory_kills()

    def _processes(self) -> dict[int, subprocess.Popen[bytes]]:
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        workers = self._worker_group.workers
        return {workers[local].global_rank: handler.proc for local, handler in handlers.items()}

    def _exit_codes(self) -> dict[int, int | None]:
        return {rank: process.poll() for rank, process in self._processes().items()}

    def _monitor_workers(self, worker_group: Any) -> RunResult:
        elsewhere = self._round.failure_elsewhere()
        if any(self._exit_codes().values()) or elsewhere:
            self._wait(_TIME_TO_LEAVE)
            codes = {rank: code for rank, code in self._exit_codes().items() if code}
            out_of_memory = memory_kills() > self._memory_kills
            elsewhere = elsewhere or self._round.failure_elsewhere()
            self.failure = first_failure(self._folder, codes, out_of_memory, elsewhere)
            return RunResult(WorkerState.FAILED)
        # The first host stays until the others are done, to pass a failure on.
        leading_others = self._round.index == 0 and self._round.lines
        if None in self._exit_codes().values() or leading_others:
            return RunResult(WorkerState.HEALTHY)
        return RunResult(WorkerState.SUCCEEDED, return_values=self._exit_codes())

    def _exit_barrier(self) -> None:
        pass

    def _shutdown(self, death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
        try:
            if death_sig is not None:
                for process in self._processes().values():
                    process.send_signal(death_sig)
                self._wait(_TIME_TO_SAVE if death_sig == signal.SIGTERM else _TIME_TO_LEAVE)
        finally:
            for process in self._processes().values():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever the rank started
                process.wait()
            self._pcontext = None

    def _wait(self, seconds: float) -> None:
        """For the ranks to exit. Once one has failed, the others have nothing left to finish."""
        deadline = time.monotonic() + seconds
        while None in (codes := self._exit_codes().values()) and time.monotonic() < deadline:
            if any(code not in (None, 0, 128 + signal.SIGTERM) for code in codes):
                deadline = min(deadline, time.monotonic() + _TIME_TO_LEAVE)
            try:
                time.sleep(0.05)
            except SignalException as again:
                if again.sigval != signal.SIGTERM:  # schedulers send that one more than once
                    raise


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


def run_ranks(folder: Path, ranks: int, round_: Round) -> JobError | None:
    """Run the job described in `folder`, and return its failure. A signal raises."""
    place = round_.store_address, round_.store.port, round_.index, round_.count
    rendezvous = StaticTCPRendezvous(*place, run_id=f"shoal-{round_.store.port}", timeout=600)
    rendezvous._store = round_.store
    spec = WorkerSpec(
        role="shoal",
        local_world_size=ranks,
        rdzv_handler=rendezvous,
        entrypoint=sys.executable,
        # Elastic expands `$` in arguments, so the user's travel in the folder.
        args=("-P", str(Path(__file__).with_name("rank.py")), str(folder)),
        max_restarts=0,
    )
    agent = _Agent(spec, folder, round_)
    with _leaving_no_trace():
        try:
            agent.run()
        except SignalException as stop:
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise JobError(f"Stopped by {stop.sigval.name}.", 128 + stop.sigval) from None
    return agent.failure
