"""Times an engine's calls from outside, counts what it trains on, and compares the ranks."""

import math
import resource
import statistics
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.data.batches import columns_of
from shoal.engine import Engine, StepResult
from shoal.errors import ConfigError
from shoal.hooks import wrap_forward, wrap_method
from shoal.monitor.outputs import Outputs, Report
from shoal.monitor.stopwatch import PHASES, Stopwatch
from shoal.monitor.timeline import start_profiling, write_timeline
from shoal.planner.rates import peak_rate

Place = str | PathLike[str] | None
_BUSY = ("compute", "optimizer", "data")


class Monitor:
    """Every rank makes one. Each `every` steps they compare notes, and `report` has the result.

    `timeline` is a file for `timeline_steps`, which count from now.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        every: int = 10,
        progress: bool = True,
        total: int | None = None,
        log: Place = None,
        tensorboard: Place = None,
        timeline: Place = None,
        timeline_steps: range = range(5, 8),
        flops_per_sample: float | None = None,
    ) -> None:
        if not isinstance(engine, Engine):
            raise ConfigError(f"Monitor takes an Engine, not a {type(engine).__name__}.")
        if type(every) is not int or every < 1:
            raise ConfigError(f"Monitor(every={every!r}): expected a whole number from 1.")
        steps = timeline_steps
        if not (isinstance(steps, range) and steps.step == 1 and 0 <= steps.start < steps.stop):
            raise ConfigError(f"Monitor(timeline_steps={steps!r}): expected a range such as 5, 8.")
        self.report: Report | None = None
        self._engine, self._every, self._flops_per_sample = engine, every, flops_per_sample
        log_path, board, self._timeline = (
            Path(each).expanduser() if each else None for each in (log, tensorboard, timeline)
        )
        self._outputs, cause = None, ""
        try:
            if engine.rank == 0:
                if self._timeline:
                    self._timeline.parent.mkdir(parents=True, exist_ok=True)
                self._outputs = Outputs(progress, total, log_path, board)
        except (OSError, ImportError) as error:
            cause = str(error)
        if cause := engine.share(cause, "Monitor()")[0]:
            raise ConfigError(f"The monitor cannot write its reports: {cause}")
        engine.attach("monitor", self)
        self._profiled = steps if timeline else range(-2, -1)
        self._profiler: torch.profiler.profile | None = None
        self._steps, self._sums, self._in_train_step = 0, Counter[str](), False
        self._peak_rate = peak_rate(engine.device, engine.config.precision)
        self._watch = Stopwatch(engine.device)
        self._handles = [
            *(
                wrap_method(owner, name, partial(self._timed, phase))
                for phase, calls in engine.calls_by_phase().items()
                for owner, name in calls
            ),
            wrap_method(engine, "train_step", self._train_step),
            wrap_forward(engine.model, self._forward),
        ]
        self._profile()

    def after_step(self, result: StepResult) -> None:
        self._steps, self._result = self._steps + 1, result
        self._sums["steps"] += 1
        with self._watch.phase("other"):
            if self._steps % self._every == 0:
                self._compare()
            self._profile()

    def close(self) -> None:
        """Every rank calls it, or the engine's `close` does."""
        if self._handles:
            self._engine.detach("monitor")
            if self._outputs and self._steps < self._profiled.start:
                warnings.warn("No timeline: the run ended before timeline_steps.", stacklevel=2)
        while self._handles:
            self._handles.pop().remove()
        self._end_profile()
        if self._sums["steps"]:
            self._compare()
        if self._outputs:
            self._outputs.close()

    def _timed(self, phase: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._watch.phase(phase):
            return method(*args, **kwargs)

    def _train_step(self, train_step: Callable[..., Any], batch: Any, loss_fn: Any) -> Any:
        self._in_train_step = True
        try:
            return train_step(
                self._pulled(batch) if isinstance(batch, Iterator) else self._counted(batch),
                loss_fn,
            )
        finally:
            self._in_train_step = False

    def _pulled(self, micro_batches: Iterator[Any]) -> Iterator[Any]:
        while (batch := self._timed("data", next, micro_batches, self)) is not self:
            yield self._counted(batch)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In a hand-written loop, this is all that the engine sees of a batch."""
        if self._in_train_step:
            return forward(*args, **kwargs)
        if trains := torch.is_grad_enabled():
            self._counted((args, kwargs))
        return self._timed("compute" if trains else "other", forward, *args, **kwargs)

    def _counted(self, batch: Any) -> Any:
        if first := [each for each in columns_of(batch) if isinstance(each, Tensor)][:1]:
            self._sums["samples"] += len(first[0])
            if first[0].dim() == 2 and first[0].dtype in (torch.int64, torch.int32):
                self._sums["tokens"] += first[0].numel()
        return batch

    def _compare(self) -> None:
        engine, (sums, self._sums) = self._engine, (self._sums, Counter[str]())
        seconds = {name: each / sums["steps"] for name, each in self._watch.take().items()}
        ranks = engine.share(
            seconds | {**sums, "peak": _peak_bytes(engine.device), "rate": self._peak_rate}
        )
        means = {name: statistics.fmean(each[name] for each in ranks) for name in PHASES}
        step = sum(means.values())
        # Ranks with one data rank have each counted the same batches.
        per_second = engine.data_size / len(ranks) / step / sums["steps"]
        samples, tokens = (
            sum(e.get(k, 0) for e in ranks) * per_second for k in ("samples", "tokens")
        )
        flops = (
            samples * self._flops_per_sample
            if self._flops_per_sample
            else tokens * _flops_per_token(engine.model)
        )
        # The others wait for it, so every rank's step is as long, and only its own work differs.
        busy = [sum(each[name] for name in _BUSY) for each in ranks]
        slowest = busy.index(max(busy))
        rest = ranks[:slowest] + ranks[slowest + 1 :] or ranks
        excess = {n: ranks[slowest][n] - statistics.median(each[n] for each in rest) for n in _BUSY}
        self.report = {
            "step": engine.steps,
            "loss": float(self._result.loss),
            "grad_norm": float(self._result.grad_norm),
            "lr": self._result.lr,
            "step_seconds": step,
            "samples_per_second": samples or None,
            "tokens_per_second": tokens or None,
            "utilisation": flops / sum(each["rate"] for each in ranks) if flops else None,
            "peak_bytes": max(each["peak"] for each in ranks),
            "seconds": means,
            "slowest_rank": slowest,
            "slowest_by": sum(excess.values()),
            "slowest_in": max(excess, key=excess.__getitem__),
        }
        if self._outputs:
            self._outputs.show(self.report)

    def _profile(self) -> None:
        if self._steps == self._profiled.start:
            self._profiler, self._watch.labels = start_profiling(), True
        elif self._steps == self._profiled.stop:
            self._end_profile()

    def _end_profile(self) -> None:
        profiler, self._profiler, self._watch.labels = self._profiler, None, False
        if profiler and self._timeline:
            write_timeline(profiler, self._engine, self._timeline)


def _flops_per_token(model: nn.Module) -> int:
    """Two for each weight that multiplies: forward, backward, and for its gradient if it trains."""
    layers = (each for each in model.modules() if not isinstance(each, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return sum(math.prod(each.shape) * (4 + 2 * each.requires_grad) for each in weights)


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
