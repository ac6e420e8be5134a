"""Picks the cause of a failed job out from the errors that it set off on other ranks."""

import json
import signal
from contextlib import suppress
from pathlib import Path

from shoal.errors import OUT_OF_MEMORY, JobError


def memory_kills() -> int:
    """How many processes the kernel has killed for memory, under any limit."""
    with suppress(OSError, KeyError):
        counts = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
        return int(counts["oom_kill"])
    return 0


def first_failure(
    folder: Path, exit_codes: dict[int, int], out_of_memory: bool, elsewhere: JobError | None
) -> JobError:
    reports = sorted(
        (json.loads(path.read_text()) for path in folder.glob("failure-*.json")),
        key=lambda report: (report["secondary"], report["time"]),
    )
    told = [JobError(f"Rank {r['rank']} failed:\n{r['text']}", r["exit_code"]) for r in reports]
    if reports and not reports[0]["secondary"]:
        return told[0]
    if verdicts := sorted(folder.glob("verdict-*")):
        return JobError(verdicts[0].read_text())
    if silent := exit_codes.keys() - {report["rank"] for report in reports}:
        return _died(min(silent), exit_codes[min(silent)], out_of_memory)
    return elsewhere or told[0]


def _died(rank: int, code: int, out_of_memory: bool) -> JobError:
    if code > 0:
        return JobError(f"Rank {rank} exited with code {code}.", code)
    if code == -signal.SIGKILL and out_of_memory:
        cause = f"for running out of memory. {OUT_OF_MEMORY}"
    else:
        cause = f"by {signal.Signals(-code).name}."
    return JobError(f"Rank {rank} was killed {cause}", 128 - code)
