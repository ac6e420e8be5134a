"""The `shoal` command. Each subcommand imports torch itself, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.cli.reporting import reporting
from shoal.cli.running import run

app = typer.Typer(
    help="Distributed training for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings={"allow_interspersed_args": False})(run)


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

    with reporting():
        run_demo(ranks, steps, checkpoints)


@app.command()
def plan(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name or folder, or module:function.")
    ],
    ranks: Annotated[int, typer.Option("-n", "--ranks", help="Over all hosts.")],
    batch: Annotated[int, typer.Option(help="Rows a step, over all ranks.")],
    device: Annotated[
        str, typer.Option(help="cpu, h100, a100-80gb and so on, or a file from `doctor --json`.")
    ] = "cpu",
    sequence: Annotated[int | None, typer.Option(help="Tokens a row, or an image's side.")] = None,
    precision: Annotated[str, typer.Option(help="Or fp32, fp16.")] = "bf16",
    optimizer: Annotated[str, typer.Option(help="Or sgd, muon, adafactor.")] = "adamw",
    as_json: Annotated[bool, typer.Option("--json", help="List every layout.")] = False,
) -> None:
    """List the layouts that fit, fastest first, without allocating the model."""
    from shoal import planner

    with reporting():
        job: dict[str, Any] = {"ranks": ranks, "batch": batch, "sequence": sequence}
        found = planner.plan(model, device=device, optimizer=optimizer, precision=precision, **job)
        print(json.dumps([each.to_json() for each in found.layouts]) if as_json else found)


@app.command()
def doctor(as_json: Annotated[bool, typer.Option("--json", help="For `plan`.")] = False) -> None:
    """Report versions, devices, transports and measured rates, for a bug report."""
    from shoal.doctor import describe, examine

    with reporting():
        print(json.dumps(examine(), indent=2) if as_json else describe(examine()))


@app.command()
def inspect(
    folder: Annotated[Path, typer.Argument(help="A folder of checkpoints, or one of them.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List the model's tensors.")] = False,
) -> None:
    """Describe a checkpoint, and verify every checksum in it."""
    from shoal.checkpoint.summary import summarise

    with reporting():
        for line in summarise(folder, tensors):
            print("".join(each if each.isprintable() else repr(each)[1:-1] for each in line))


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(help="DeepSpeed's folder, or one tag in it.")],
    out: Annotated[Path, typer.Argument(help="A folder of checkpoints, which gains one.")],
    weights_only: Annotated[bool, typer.Option("--weights-only", help="No optimizer.")] = False,
) -> None:
    """Turn a DeepSpeed checkpoint into Shoal's, without running any of its pickled code."""
    from shoal.checkpoint.deepspeed import convert_checkpoint

    with reporting():
        print(f"Converted {source} to {convert_checkpoint(source, out, weights_only)}")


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

    with reporting():
        checkpoint = Checkpoint.newest_in(folder)
        export_checkpoint(checkpoint, out, dtype_named(dtype))
        print(f"Exported {checkpoint.directory} to {out}")
