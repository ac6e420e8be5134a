"""How a command ends on an error that Shoal raised on purpose."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from shoal.errors import JobError, ShoalError


@contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except ShoalError as error:
        print(f"shoal: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_code if isinstance(error, JobError) else 2) from None
