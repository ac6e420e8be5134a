"""What each rank's process runs: take a share of the cores, run the job, report a failure.

It is run as a file, and imports torch only once the thread count is set.
"""

import ctypes
import json
import os
import pickle
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from shoal.errors import PeerError
from shoal.geometry import even_bounds

_PR_SET_PDEATHSIG = 1
_GLOO_LOST_PEER = ("Connection closed by peer", "Connection reset by peer")


def _cores() -> list[int]:
    """The allowed cores, with the hardware threads of each one next to each other."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=_physical_core)


def _physical_core(core: int) -> tuple[int, ...]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    files = [topology / "physical_package_id", topology / "core_id"]
    return tuple(int(file.read_text()) for file in files) if files[1].exists() else (0, core)


def _take_cores(rank: int, ranks: int) -> None:
    cores = _cores()
    mine = cores[slice(*even_bounds(len(cores), ranks)[rank : rank + 2])]
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdigit() and int(wanted) * ranks > len(cores):
        return  # the user wants ranks to overlap
    # Equal on all ranks, since a step takes as long as its slowest rank.
    threads = len(set(map(_physical_core, cores))) // ranks
    os.environ.setdefault("OMP_NUM_THREADS", str(max(threads, 1)))
    if "torch" in sys.modules and not wanted:  # a site hook has imported it, with all the cores
        sys.modules["torch"].set_num_threads(max(threads, 1))
    if ranks <= len(cores) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, mine)


def _die_with(launcher: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:
            os._exit(1)


def _run(folder: Path, job: dict[str, Any], rank: int) -> None:
    sys.argv = job["argv"]
    if option := job.get("rank_option"):
        sys.argv.insert(1, f"{option}={os.environ['LOCAL_RANK']}")
    if job.get("is_module"):
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    if "path" not in job:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
        return
    import cloudpickle

    sys.path[:] = job["path"]
    function, args, kwargs = pickle.loads((folder / "call").read_bytes())
    (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(function(*args, **kwargs)))


def _report(folder: Path, rank: int, error: BaseException) -> int:
    exit_code, frames = 1, error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        exit_code = error.code if isinstance(error.code, int) else 1
        text = f"It exited with code {exit_code}." if error.code == exit_code else str(error.code)
    secondary = isinstance(error, PeerError) or any(each in str(error) for each in _GLOO_LOST_PEER)
    report = {"rank": rank, "time": time.time(), "secondary": secondary}
    draft = folder / f"draft-{rank}"
    draft.write_text(json.dumps(report | {"text": text, "exit_code": exit_code}))
    draft.rename(folder / f"failure-{rank}.json")
    return exit_code


def main(folder: Path) -> int:
    job = json.loads((folder / "job.json").read_text())
    rank = int(os.environ["RANK"])
    _die_with(job["launcher"])
    _take_cores(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    os.environ.update(job["environment"], SHOAL_VERDICT_FILE=str(folder / f"verdict-{rank}"))
    try:
        _run(folder, job, rank)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return 0
        return _report(folder, rank, error)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
