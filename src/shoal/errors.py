"""The errors that Shoal raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

OUT_OF_MEMORY = "`shoal plan` lists the layouts that fit, and Config.auto(...) picks one."


class ShoalError(Exception):
    """Base of every error that Shoal raises on purpose."""


class ConfigError(ShoalError, ValueError):
    """An option is invalid, or does not fit the model, the optimizer or the ranks."""


class UnknownOptionError(ConfigError, TypeError):
    """As for any wrong keyword in Python, it is a TypeError too."""


class CutError(ConfigError):
    """The model, or the loss, cannot be cut into these pipeline stages."""


class MismatchError(ShoalError):
    """The ranks disagree: they are in different calls, or hold different settings."""


class PeerError(ShoalError):
    """Another rank failed, left or fell silent. The cause lies with that rank."""


class PeerLeftError(PeerError):
    """Its connection has closed."""


class NonFiniteError(ShoalError):
    """Too many steps in a row were skipped."""


class CheckpointError(ShoalError):
    """A checkpoint or an export cannot be written, is damaged, or does not fit the engine."""


class PeerCheckpointError(PeerError, CheckpointError):
    """Another rank's `CheckpointError`, so that one handler serves on every rank."""


class JobError(ShoalError):
    """A launched job failed."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def listing(items: Iterable[object], limit: int = 5) -> str:
    """Name the first few items, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def by_rank(values: Iterable[object]) -> str:
    """Say which ranks hold which of `values`, given in rank order."""
    holders: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(str(value), []).append(rank)
    return "; ".join(
        f"rank{'s' * (len(ranks) > 1)} {listing(ranks)}: {value}"
        for value, ranks in holders.items()
    )


def nearest(name: str, known: Iterable[str]) -> str:
    return get_close_matches(name, list(known), n=1, cutoff=0)[0]
