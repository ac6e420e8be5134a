"""Some steps of all ranks, from `torch.profiler`, as one file that Perfetto opens."""

import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from shoal.engine import Engine


def start_profiling() -> torch.profiler.profile:
    (profiler := torch.profiler.profile(acc_events=True)).start()
    return profiler


def write_timeline(profiler: torch.profiler.profile, engine: Engine, path: Path) -> None:
    """Every rank calls it. Ranks on different hosts line up as well as their clocks do."""
    profiler.stop()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        mine = json.loads(Path(folder, "trace.json").read_bytes())
    traces = engine.collect(mine)
    if engine.rank:
        return
    origin = min(trace.get("baseTimeNanoseconds", 0) for trace in traces)
    events = [event for rank, trace in enumerate(traces) for event in _of_rank(trace, rank, origin)]
    content = json.dumps({"traceEvents": events}).encode()
    path.write_bytes(gzip.compress(content, 3) if path.suffix == ".gz" else content)


def _of_rank(trace: dict[str, Any], rank: int, origin: int) -> list[dict[str, Any]]:
    """One process for each rank, with a track for each of its threads and streams."""
    shift = (trace.get("baseTimeNanoseconds", 0) - origin) / 1000
    tracks, events = dict[object, int](), []
    for event in trace["traceEvents"]:
        if event["ph"] == "X" and event.get("cat") != "Trace":
            track = tracks.setdefault((event["pid"], event["tid"]), len(tracks) + 1)
            place = {"pid": rank + 1, "tid": (rank + 1) * 1000 + track, "ts": event["ts"] + shift}
            events.append(event | place)
    name = {
        "ph": "M",
        "name": "process_name",
        "pid": rank + 1,
        "args": {"name": f"rank {rank}, pid"},
    }
    return [name, *events]
