"""The `shoal` command. Each subcommand imports torch itself, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from shoal.errors import JobError, ShoalError

app = typer.Typer(
    help="Distributed training for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except ShoalError as error:
        print(f"shoal: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_code if isinstance(error, JobError) else 2) from None


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(help="The Python file that every rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on unchanged.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, help="Processes to start.", show_default="GPUs, or 1"),
    ] = None,
) -> None:
    """Run a training script on several ranks of this host."""
    from shoal.launcher import run_script

    with _reporting():
        run_script(script, arguments or [], ranks)


@app.command()
def demo(
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, help="Processes to start.", show_default="GPUs, or 2"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 400,
) -> None:
    """Train a small sharded GPT on Python's own documentation, with no download."""
    from shoal.demo import run_demo

    with _reporting():
        run_demo(ranks, steps)
