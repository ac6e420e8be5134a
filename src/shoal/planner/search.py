"""Goes through the layouts of a job, and sorts their forecasts."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import nn

from shoal import precision as dtypes
from shoal import structure
from shoal.config import Config
from shoal.data.batches import take_rows
from shoal.errors import ConfigError, listing
from shoal.planner import division, sources
from shoal.planner.forecast import Forecast, forecast
from shoal.planner.hardware import Hardware
from shoal.planner.placement import Job, Placement
from shoal.planner.report import describe
from shoal.planner.trace import trace
from shoal.tensor.plan import plan_for
from shoal.zero.offload import STATES

MOST_RANKS = 1 << 17
_MOST_STAGES = 32
_OPTIMIZERS = {"adamw": 2, "adam": 2} | {kind.__name__.lower(): n for kind, n in STATES.items()}
_SEARCHED = {"zero", "replicas", "micro_batches", "recompute", "offload", "pipeline", "tensor"}
# These leave memory and time as they are, or the engine's own code takes them in.
_UNDERSTOOD = {
    *("precision", "clip_norm", "transport", "timeout", "units", "keep_fp32", "loss_scale"),
    *("max_skipped_steps", "device", "sync_batch_norm", "tensor_plan", "schedule", "cuts"),
    *("layer_order", "every_stage", "kernels"),
}


@dataclass(frozen=True)
class Plan:
    """`layouts` has all that were considered: those that fit, fastest first, then the rest."""

    layouts: list[Forecast]
    summary: str
    remedy: str = ""  # if nothing fits

    @property
    def best(self) -> Forecast:
        if not self.layouts[0].fits:
            raise ConfigError(self.remedy)
        return self.layouts[0]

    def __str__(self) -> str:
        return describe(self.summary, self.layouts, self.remedy)


def plan(
    model: sources.Model,
    *,
    ranks: int,
    batch: int,
    device: str | os.PathLike[str] | Hardware = "cpu",
    sequence: int | None = None,
    optimizer: str = "adamw",
    sample: Any = None,
    loss_fn: sources.LossFunction | None = None,
    **fixed: Any,
) -> Plan:
    """`batch` counts rows over all ranks. `fixed` are fields of `Config` that all layouts share."""
    for name, value in (("ranks", ranks), ("batch", batch), ("sequence", sequence or 1)):
        most = MOST_RANKS if name == "ranks" else 1 << 30
        if type(value) is not int or not 1 <= value <= most:
            raise ConfigError(f"{name} must be a whole number from 1 to {most}, not {value!r}.")
    Config.check_names(fixed)
    if unknown := fixed.keys() - _SEARCHED - _UNDERSTOOD:
        raise ConfigError(f"The planner does not forecast {listing(sorted(unknown))}.")
    if type(fixed.get("recompute", False)) is not bool:
        raise ConfigError("The planner forecasts recompute=True and False only.")
    if optimizer.lower() not in _OPTIMIZERS:
        raise ConfigError(f"The optimizer is {optimizer!r}; expected {', '.join(_OPTIMIZERS)}.")
    if (sample is None) != (loss_fn is None):
        raise ConfigError("Give a sample batch and a loss_fn together.")
    hardware, built = sources.hardware_named(device), sources.build(model)
    if loss_fn is None:
        sample, loss_fn = sources.made_up_batch(built, sequence)
    search = _Search(built, sample, loss_fn, hardware, fixed)
    job = Job(search.trace, hardware, ranks, batch, _OPTIMIZERS[optimizer.lower()])
    if not (layouts := search.forecasts(job)):
        few = f"A batch of {batch} has too few rows for each rank to have one. " * (batch < ranks)
        cause = search.refusal or "The options given do not fit the model or the ranks."
        raise ConfigError(f"No layout suits {ranks} ranks. {few}{cause}")
    count = sum(record.numel for record in search.records)
    summary = f"{count:,} parameters on {ranks:,} x {hardware.name}, {batch:,} rows a step"
    return Plan(layouts, summary, "" if layouts[0].fits else search.remedy(job, layouts[0]))


class _Search:
    def __init__(
        self, model: nn.Module, sample: Any, loss_fn: Any, hardware: Hardware, fixed: dict[str, Any]
    ) -> None:
        self._model, self._fixed, self.refusal = model, fixed, ""
        self._split_for = 1  # the size of tensor group that the records describe now
        self._cuts: dict[int, Any] = {}
        self._divisions: dict[tuple[int, int], division.Division | None] = {}
        base = self._config(pipeline=fixed.get("pipeline", 1), tensor=fixed.get("tensor", 1))
        self.records = records = structure.describe(model)
        structure.assign_blocks(model, records, base.units)
        dtypes.assign_dtypes(
            model, records, base, torch.device("cpu" if hardware.on_cpu else "cuda")
        )
        styles = {}
        with suppress(ConfigError):  # it has no plan, which `split` will say if asked
            modules = dict(model.named_modules())
            named = plan_for(model, self._config(pipeline=base.pipeline, tensor=2))
            styles = {modules[name]: style for name, style in named.items() if name in modules}
        rows = take_rows(sample, slice(2))
        self.trace = trace(model, records, rows, loss_fn, base.precision, hardware.on_cpu, styles)

    def forecasts(self, job: Job) -> list[Forecast]:
        found = []
        widths = [n for n in _divisors(job.ranks) if n <= job.hardware.devices_per_host]
        for width in self._choices("tensor", widths):
            depths = [n for n in _divisors(job.ranks // width) if n <= _MOST_STAGES]
            for depth in self._choices("pipeline", depths):
                if job.ranks % (width * depth) == 0 and (divided := self._divide(depth, width)):
                    configs = self._configs(job, depth, width)
                    found += [forecast(Placement(job, divided, each)) for each in configs]
        return sorted(found, key=_merit)

    def remedy(self, job: Job, leanest: Forecast) -> str:
        peak, host = leanest.peak_bytes_per_rank / 2**30, leanest.memory.host / 2**30
        text = f"Nothing fits: the leanest layout needs {peak:.1f} GiB a rank"
        text += f", and {host:.1f} of the host's." if host else "."
        state = leanest.memory.weights + leanest.memory.gradients + leanest.memory.optimizer
        if job.hardware.on_cpu:
            return f"{text} Use more hosts, or Config(zero=3, offload='all', offload_dir=...)."
        for ranks in (job.ranks << shift for shift in range(1, 11)):
            larger = replace(job, ranks=ranks, batch=max(job.batch, ranks))
            if ranks <= MOST_RANKS and any(each.fits for each in self.forecasts(larger)[:1]):
                batch = f", with a batch of {larger.batch:,}" * (larger.batch > job.batch)
                return f"{text} It would on {ranks:,} ranks{batch}."
        cause = "shorter sequences" if leanest.memory.activations > state else "16 bits, or LoRA"
        return f"{text} More ranks would not help; try {cause}."

    def _config(self, pipeline: int, tensor: int, **options: Any) -> Config:
        fixed = {name: self._fixed[name] for name in self._fixed.keys() - _SEARCHED}
        idle = {"tensor_plan"} if tensor == 1 else set()
        idle |= {"schedule", "cuts", "layer_order", "every_stage"} if pipeline == 1 else set()
        acting = {name: fixed[name] for name in fixed.keys() - idle}
        return Config(pipeline=pipeline, tensor=tensor, **acting, **options)

    def _choices(self, name: str, usual: list[Any]) -> list[Any]:
        return [self._fixed[name]] if name in self._fixed else usual

    def _divide(self, depth: int, width: int) -> division.Division | None:
        """None if the engine would refuse. Each cut is made once, and so is its refusal."""
        if (depth, width) not in self._divisions:
            self._divisions[depth, width], config = None, self._config(depth, width)
            try:
                if depth not in self._cuts:
                    self._cuts[depth] = None
                    cut = division.cut(self._model, self.records, config, self.trace)
                    self._cuts[depth] = cut, [record.holders for record in self.records]
                if self._cuts[depth]:
                    self._split(config)
                    for record, holders in zip(self.records, self._cuts[depth][1], strict=True):
                        record.holders = holders
                    found, stages = self._cuts[depth][0]
                    divided = division.divide(self.records, found, stages, self.trace, width)
                    self._divisions[depth, width] = divided
            except ConfigError as error:
                self.refusal = str(error)
        return self._divisions[depth, width]

    def _split(self, config: Config) -> None:
        if self._split_for != config.tensor:
            self._split_for = 0
            division.split(self._model, self.records, config)
            self._split_for = config.tensor

    def _configs(self, job: Job, depth: int, width: int) -> Iterator[Config]:
        data, on_cpu = job.ranks // depth // width, job.hardware.on_cpu
        rows, hosts = -(-job.batch // data), data * width // job.hardware.devices_per_host
        counts = sorted({-(-rows // (1 << shift)) for shift in range(rows.bit_length() + 1)})
        has_blocks = any(part.is_block for part in self.trace.parts)
        for zero, count, recompute, offload, replicas in product(
            self._choices("zero", [1, 2, 3, 0] if data > 1 or not on_cpu else [1]),
            self._choices("micro_batches", counts),
            self._choices("recompute", [False, True][: 1 + has_blocks]),
            self._choices("offload", ["none"] if on_cpu else ["none", "optimizer", "all"]),
            self._choices("replicas", [1] if on_cpu or hosts < 2 or data % hosts else [1, hosts]),
        ):
            options = {"zero": zero, "micro_batches": count, "recompute": recompute}
            options |= {"offload": offload, "replicas": replicas}
            options["partition_activations"] = bool(recompute) and width > 1
            useless = zero < 3 and (offload == "all" or replicas > 1 or (data == 1 and zero != 1))
            useless |= zero == 0 and offload != "none"
            possible = data <= job.batch and count <= rows and data % replicas == 0
            possible &= has_blocks or not recompute
            if possible and (not useless or "zero" in self._fixed):
                with suppress(ConfigError):
                    yield self._config(depth, width, **options)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, min(number, 1024) + 1) if number % each == 0]


def _merit(layout: Forecast) -> tuple[bool, float, int]:
    return not layout.fits, layout.step_seconds * layout.fits, layout.peak_bytes_per_rank
