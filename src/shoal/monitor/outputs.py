"""Where rank 0 sends each report: a progress bar, JSON Lines and TensorBoard."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

Report = dict[str, Any]


def as_line(report: Report) -> str:
    unit = "tokens" if report["tokens_per_second"] else "samples"
    rate = report[f"{unit}_per_second"]
    speed = f"{rate:,.0f} {unit}/s" if rate else f"{report['step_seconds']:.3f} s a step"
    parts = [f"loss {report['loss']:.3f}", speed]
    if report["utilisation"] is not None:
        parts.append(f"utilisation {report['utilisation']:.0%}")
    parts.append(f"{report['peak_bytes'] / 2**30:.2f} GiB")
    shares = {name: each / report["step_seconds"] for name, each in report["seconds"].items()}
    parts.append(", ".join(f"{name} {each:.0%}" for name, each in shares.items() if each >= 0.005))
    if report["slowest_by"] >= 0.1 * report["step_seconds"]:
        late = f"{report['slowest_by'] * 1000:.0f} ms, in {report['slowest_in']}"
        parts.append(f"rank {report['slowest_rank']} is slowest by {late}")
    return " | ".join(parts)


class Outputs:
    def __init__(self, bar: bool, total: int | None, log: Path | None, board: Path | None) -> None:
        self._closing, self._log, self._board, self._bar = ExitStack(), None, None, None
        self._console = Console(markup=False, highlight=False, quiet=not bar)
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            self._log = self._closing.enter_context(log.open("a", buffering=1))
        if board:
            from torch.utils.tensorboard import SummaryWriter

            self._board = self._closing.enter_context(SummaryWriter(board))
        if bar and self._console.is_terminal:
            text = TextColumn("{task.description}", table_column=Column(no_wrap=False, ratio=1))
            columns = MofNCompleteColumn(), BarColumn(12), TimeElapsedColumn(), text
            self._bar = Progress(*columns, console=self._console, auto_refresh=False, expand=True)
            self._task = self._closing.enter_context(self._bar).add_task("", total=total)

    def show(self, report: Report) -> None:
        if self._bar:
            update = {"completed": report["step"], "description": as_line(report)}
            self._bar.update(self._task, refresh=True, **update)
        else:
            self._console.print(f"step {report['step']}: {as_line(report)}", soft_wrap=True)
        if self._log:  # JSON has no NaN
            odd = (k for k, v in report.items() if isinstance(v, float) and not math.isfinite(v))
            print(json.dumps(report | dict.fromkeys(odd)), file=self._log)
        phases = {f"seconds/{name}": each for name, each in report["seconds"].items()}
        for name, value in (report | phases).items():
            if self._board and name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, report["step"])
        if self._board:
            self._board.flush()

    def close(self) -> None:
        self._closing.close()
