"""A plan as text."""

import re
from dataclasses import fields, replace

from shoal.config import Config
from shoal.planner.forecast import Forecast

_SHOWN = 8
_COLUMNS = "step peak weights grads optim activ buffers host within between bubble"


def to_paste(config: Config) -> str:
    values = ((each.name, getattr(config, each.name), each.default) for each in fields(config))
    given = [
        f"{name}={value!r}" for name, value, usual in values if value != usual or name == "zero"
    ]
    text = re.sub(r"<class '(?:[^']*\.)?(\w+)'>", r"'\1'", ", ".join(given))  # a name selects too
    return f"Config({text})".replace("'", '"')


def describe(summary: str, layouts: list[Forecast], remedy: str) -> str:
    fitting = [each for each in layouts if each.fits]
    lines = [
        f"{summary}. {len(fitting):,} of {len(layouts):,} layouts fit.",
        "Seconds a step; GiB on a rank, and GiB that it sends within and between hosts:",
        "",
        "".join(f"{name:>8}" for name in _COLUMNS.split()),
    ]
    # Of those that differ only in micro-batches and offloading, the fastest says enough.
    kinds: dict[Config, Forecast] = {}
    for each in fitting or layouts[:1]:
        kinds.setdefault(replace(each.config, micro_batches=1, offload="none"), each)
    for each in list(kinds.values())[:_SHOWN]:
        sizes = [each.peak_bytes_per_rank, *vars(each.memory).values()]
        sizes += [each.bytes_within_hosts, each.bytes_between_hosts]
        figures = "".join(f"{size / 2**30:8.{2 if size < 100 << 30 else 0}f}" for size in sizes)
        lines += [
            f"{each.step_seconds:8.3f}{figures}{each.bubble:8.0%}",
            f"{'':8}{to_paste(each.config)}",
        ]
    return "\n".join([*lines, "", remedy] if remedy else lines)
