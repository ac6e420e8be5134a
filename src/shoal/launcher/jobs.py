"""A job as its caller sees it: what to run, and what came of it."""

import json
import os
import pickle
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from shoal.comm.network import interface_environment
from shoal.comm.world import count_devices
from shoal.errors import ConfigError, JobError
from shoal.launcher.agent import run_ranks
from shoal.launcher.hostfile import MOST_RANKS
from shoal.launcher.hosts import Hosts, Rendezvous

T = TypeVar("T")
_RANK_OPTION = re.compile(rb"""add_argument\(\s*["'](--local[_-]rank)["']""")
_TERMINATED = 128 + signal.SIGTERM


@dataclass(frozen=True)
class Script:
    """What each rank runs, as `python name arguments` or `python -m name arguments` would."""

    name: str
    arguments: Sequence[str] = ()
    is_module: bool = False
    local_rank: bool | None = None  # whether to pass --local_rank; None for "if it takes one"

    def check(self) -> None:
        if not self.is_module and not os.path.exists(self.name):
            raise ConfigError(f"There is no script at {self.name!r}.")

    def rank_option(self) -> str:
        found = None
        if not self.is_module and os.path.isfile(self.name):
            found = _RANK_OPTION.search(Path(self.name).read_bytes())
        wanted = bool(found) if self.local_rank is None else self.local_rank
        return (found[1].decode() if found else "--local_rank") * wanted


def run_script(script: Script, ranks: int | None, hosts: Hosts, max_restarts: int) -> None:
    script.check()
    job = {"argv": [script.name, *script.arguments], "is_module": script.is_module}
    with _job_folder() as folder:
        job["rank_option"] = script.rank_option()
        _run(folder, ranks or count_devices() or 1, job, hosts, max_restarts)


def launch(function: Callable[..., T], ranks: int, *args: Any, **kwargs: Any) -> list[T]:
    """Call `function(*args, **kwargs)` in `ranks` new processes, and return each one's result.

    A failure raises `ShoalError` with the first failing rank's traceback.
    """
    with _job_folder() as folder:
        try:
            (folder / "call").write_bytes(cloudpickle.dumps((function, args, kwargs)))
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(f"Cannot send the function to new processes: {error}") from error
        _run(folder, ranks, {"argv": sys.argv, "path": sys.path}, Hosts())
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]


@contextmanager
def _job_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shoal-") as name:  # private to this user
        yield Path(name)


def _run(
    folder: Path, ranks: int, job: dict[str, Any], hosts: Hosts, max_restarts: int = 0
) -> None:
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise ConfigError(f"A host runs from 1 to {MOST_RANKS} ranks, not {ranks!r}.")
    with closing(Rendezvous(hosts, job["argv"] or [""])) as rendezvous:
        for restart in range(max_restarts + 1):
            for report in (*folder.glob("failure-*"), *folder.glob("verdict-*")):
                report.unlink()
            round_ = rendezvous.next_round()
            environment = interface_environment(round_.own_address)
            environment["TORCHELASTIC_RESTART_COUNT"] = str(restart)
            environment |= {"CROSS_RANK": str(round_.index), "CROSS_SIZE": str(round_.count)}
            environment["LOCAL_SIZE"] = str(ranks)
            job |= {"environment": environment, "launcher": os.getpid()}
            (folder / "job.json").write_text(json.dumps(job))
            try:
                failure = run_ranks(folder, ranks, round_)
            except JobError as stopped:
                round_.end(stopped)
                raise
            round_.end(failure)
            if failure is None:
                return
            # Ranks that saved and left on SIGTERM were told to stop, unless their host is gone.
            if restart == max_restarts or (failure.exit_code == _TERMINATED and round_.count == 1):
                vars(failure)["reached_all_hosts"] = True
                raise failure
            print(
                f"shoal: {failure}\nshoal: restart {restart + 1} of {max_restarts}", file=sys.stderr
            )
