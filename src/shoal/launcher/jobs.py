"""A job as its caller sees it: what to run, and what came of it."""

import json
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from shoal.comm.world import count_devices, loopback_environment
from shoal.errors import ConfigError, JobError
from shoal.launcher.agent import run_ranks

T = TypeVar("T")
MOST_RANKS = 256


def run_script(script: str, arguments: Sequence[str], ranks: int | None) -> None:
    """Run a Python file on each rank, as `python script arguments` would."""
    if not os.path.exists(script):
        raise ConfigError(f"There is no script at {script!r}.")
    with _job_folder() as folder:
        _run(folder, ranks or count_devices() or 1, {"argv": [script, *arguments]})


def launch(function: Callable[..., T], ranks: int, *args: Any, **kwargs: Any) -> list[T]:
    """Call `function(*args, **kwargs)` in `ranks` new processes, and return each one's result.

    A failure raises `ShoalError` with the first failing rank's traceback.
    """
    with _job_folder() as folder:
        try:
            (folder / "call").write_bytes(cloudpickle.dumps((function, args, kwargs)))
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(f"Cannot send the function to new processes: {error}") from error
        _run(folder, ranks, {"argv": sys.argv, "path": sys.path})
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]


@contextmanager
def _job_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shoal-") as name:  # private to this user
        yield Path(name)


def _run(folder: Path, ranks: int, job: dict[str, Any]) -> None:
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise ConfigError(f"A host runs from 1 to {MOST_RANKS} ranks, not {ranks!r}.")
    job |= {"environment": loopback_environment(), "launcher": os.getpid()}
    (folder / "job.json").write_text(json.dumps(job))
    if exit_codes := run_ranks(folder, ranks):
        raise _first_failure(folder, exit_codes)


def _first_failure(folder: Path, exit_codes: dict[int, int]) -> JobError:
    """The cause, rather than the errors that it set off on the other ranks."""
    reports = sorted(
        (json.loads(path.read_text()) for path in folder.glob("failure-*.json")),
        key=lambda report: (report["secondary"], report["time"]),
    )
    reported = {report["rank"] for report in reports}
    # The agent ends the survivors with SIGTERM, so any other silent death came first.
    silent = sorted(
        exit_codes.keys() - reported, key=lambda rank: exit_codes[rank] == -signal.SIGTERM
    )
    killed = silent and exit_codes[silent[0]] != -signal.SIGTERM
    if reports and not (killed and reports[0]["secondary"]):
        first = reports[0]
        return JobError(f"Rank {first['rank']} failed:\n{first['text']}", first["exit_code"])
    rank = silent[0]
    if exit_codes[rank] > 0:
        return JobError(f"Rank {rank} exited with code {exit_codes[rank]}.", exit_codes[rank])
    name = signal.Signals(-exit_codes[rank]).name
    hint = " The usual cause is that the host ran out of memory." if name == "SIGKILL" else ""
    return JobError(f"Rank {rank} was killed by {name}.{hint}", 128 - exit_codes[rank])
