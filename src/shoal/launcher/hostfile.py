"""DeepSpeed's hostfile, and its options for choosing among the hosts and their devices."""

import re
from pathlib import Path

from shoal.errors import ConfigError, listing

Slots = dict[str, list[int]]  # each host's devices, in the order of their ranks

MOST_RANKS = 256  # on one host
# No leading dash, which ssh would take for an option.
_LINE = re.compile(r"(\w[\w.@:%-]*)\s+slots\s*=\s*([0-9]{1,9})", re.IGNORECASE)
_CHOICE = re.compile(r"([^:]+)(?::([0-9]+(?:,[0-9]+)*))?")


def read_hostfile(path: Path) -> Slots:
    try:
        lines = path.expanduser().read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise ConfigError(f"The hostfile {path} is not UTF-8; save it as that.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read the hostfile: {error}") from None
    slots: Slots = {}
    for number, line in enumerate(lines, start=1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(line)) or not 1 <= int(match[2]) <= MOST_RANKS:
            raise ConfigError(
                f"Line {number} of {path} is {line[:80]!r}; expected `NAME slots=N`, with N from "
                f"1 to {MOST_RANKS}."
            )
        if match[1] in slots:
            raise ConfigError(f"Line {number} of {path} names {match[1]} again.")
        slots[match[1]] = list(range(int(match[2])))
    if not slots:
        raise ConfigError(f"The hostfile {path} names no host.")
    return slots


def choose(
    slots: Slots, include: str | None, exclude: str | None, hosts: int | None, ranks: int | None
) -> Slots:
    """`include` and `exclude` are like `a:0,1@b`. `hosts` and `ranks` take the first so many."""
    if sum(map(bool, (include, exclude, hosts or ranks))) > 1:
        raise ConfigError("Give one of --include, --exclude, and the numbers of hosts and ranks.")
    if include or exclude:
        named = _named(include or exclude or "", slots)
        slots = {
            host: [each for each in devices if (each in named.get(host, ())) == bool(include)]
            for host, devices in slots.items()
        }
    if (hosts or 0) > len(slots) or (ranks or 0) > min(map(len, slots.values())):
        raise ConfigError(f"There are fewer hosts or slots than that: {_described(slots)}.")
    chosen = {host: devices[:ranks] for host, devices in list(slots.items())[:hosts] if devices}
    if not chosen:
        raise ConfigError("--exclude leaves nothing to run on.")
    return chosen


def _named(choices: str, slots: Slots) -> Slots:
    named: Slots = {}
    for choice in "".join(choices.split()).split("@"):
        match = _CHOICE.fullmatch(choice)
        devices = slots.get(match[1], []) if match else []
        wanted = [*map(int, match[2].split(","))] if match and match[2] else devices
        if not match or not devices or not set(wanted) <= set(devices):
            raise ConfigError(f"{choice!r} is not among the hosts' slots: {_described(slots)}.")
        named.setdefault(match[1], []).extend(wanted)
    return named


def _described(slots: Slots) -> str:
    return listing(f"{host} has {len(devices)}" for host, devices in slots.items())
