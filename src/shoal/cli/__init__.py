"""The `shoal` command. Each subcommand imports torch itself, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
    nnodes: Annotated[str, typer.Option(help="Hosts, or MIN:MAX. Run this on each.")] = "1",
    rendezvous: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The first host, and a free port on it.")
    ] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="Times to start again on failure.")] = 0,
) -> None:
    """Run a training script on several ranks, of one host or many."""
    from shoal.launcher import Hosts, run_script

    with _reporting():
        run_script(script, arguments or [], ranks, Hosts.parse(nnodes, rendezvous), max_restarts)


@app.command()
def demo(
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, help="Processes to start.", show_default="GPUs, or 2"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 400,
    checkpoints: Annotated[Path, typer.Option(help="Where it saves, and resumes from.")] = Path(
        "shoal-demo"
    ),
) -> None:
    """Train a small sharded GPT on Python's own documentation, with no download."""
    from shoal.demo import run_demo

    with _reporting():
        run_demo(ranks, steps, checkpoints)


@app.command()
def inspect(
    folder: Annotated[Path, typer.Argument(help="A folder of checkpoints, or one of them.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List the model's tensors.")] = False,
) -> None:
    """Describe a checkpoint, and verify every checksum in it."""
    from shoal.checkpoint.summary import summarise

    with _reporting():
        for line in summarise(folder, tensors):
            print("".join(each if each.isprintable() else repr(each)[1:-1] for each in line))


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="A folder of checkpoints, or one of them.")],
    out: Annotated[Path, typer.Argument(help="A .safetensors file, or a folder.")],
    dtype: Annotated[str, typer.Option(help="Such as bfloat16.")] = "float32",
) -> None:
    """Write a checkpoint's weights for use elsewhere."""
    from shoal.checkpoint.codec import dtype_named
    from shoal.checkpoint.export import export_checkpoint
    from shoal.checkpoint.reader import Checkpoint

    with _reporting():
        checkpoint = Checkpoint.newest_in(folder)
        export_checkpoint(checkpoint, out, dtype_named(dtype))
        print(f"Exported {checkpoint.directory} to {out}")
