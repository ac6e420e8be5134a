"""Times all that is not a step, for GPT-2 at stage 3 in bf16, through each interface."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn

import shoal
from benchmarks import checkpoints, contenders, interfaces
from benchmarks.measure import seconds_of
from benchmarks.workloads import WORKLOADS, loss_of

SETTING = contenders.Setting(WORKLOADS["gpt2"], "bf16")
OPERATIONS = ("set-up", "evaluate", "gathered", "generate", "save", "load", "export")
Operations = dict[str, Callable[[], object]]


def _generate(model: Any, batch: Tensor) -> None:
    lengths = {"min_new_tokens": 16, "max_new_tokens": 16}
    model.eval().generate(batch[:, :16], use_cache=True, pad_token_id=0, **lengths)


@torch.no_grad()
def _evaluate(model: nn.Module, batch: Tensor) -> None:
    model.eval()
    dist.all_reduce(sum(loss_of(model, batch) for _ in range(4)))


def _shoal(model: nn.Module, batch: Tensor, folder: Path) -> Operations:
    engine = shoal.Engine(model, contenders.adamw(model), shoal.Config(zero=3, precision="bf16"))
    engine.train_step(batch, loss_of)

    def gathered() -> None:
        with engine.gathered():
            pass

    return {
        "evaluate": lambda: engine.evaluate([batch] * 4, loss_of),
        "gathered": gathered,
        "save": lambda: engine.save(folder, keep=1).result(),
        "load": lambda: engine.load(folder),
        "export": lambda: engine.export(folder / "model.safetensors", torch.bfloat16),
    }


def _script(package: str, model: nn.Module, batch: Tensor, folder: Path) -> Operations:
    engine = contenders.deepspeed_engine(model, SETTING, 3, package)
    contenders.deepspeed_loop(engine, SETTING)(batch)

    def gathered() -> None:
        with import_module(package).zero.GatheredParameters(list(model.parameters())):
            pass

    return {
        "evaluate": lambda: _evaluate(engine, batch),
        "gathered": gathered,
        "save": lambda: (engine.save_checkpoint(folder, "last"), os.sync()),
        "load": lambda: engine.load_checkpoint(folder),
        "export": lambda: engine.save_16bit_model(folder),
    }


def _fsdp2(model: nn.Module, batch: Tensor, folder: Path) -> Operations:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    save, load = checkpoints.with_dcp(model, batch, SETTING)

    def whole(**options: bool) -> dict[str, Any]:
        return get_model_state_dict(model, options=StateDictOptions(True, **options))

    def export() -> None:
        if state := whole(cpu_offload=True):
            del state["lm_head.weight"]
            save_file({k: v.bfloat16() for k, v in state.items()}, folder / "model.safetensors")

    return {
        "evaluate": lambda: _evaluate(model, batch),
        "gathered": whole,
        "save": lambda: save(folder)(),
        "load": lambda: load(folder),
        "export": export,
    }


def _trainer(model: nn.Module, batch: Tensor, folder: Path) -> Operations:
    rows = [{"input_ids": batch[0, 1:], "labels": batch[0, 1:]}] * 4 * dist.get_world_size()
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_steps": 1}
    options |= {"prediction_loss_only": True, "save_total_limit": 1, "output_dir": folder}
    trainer = interfaces.trainer_for(model, SETTING, 3, rows, **options)
    trainer.train()
    return {
        "evaluate": lambda: trainer.evaluate(rows),
        "save": lambda: trainer._save_checkpoint(model, None),
        "export": lambda: trainer.save_model(folder / "final"),
    }


def _lightning(model: nn.Module, batch: Tensor, folder: Path) -> Operations:
    module = interfaces.lightning_module(model, lambda: loss_of(model, batch))
    trainer = interfaces.lightning_trainer(SETTING, 3, max_steps=1, limit_val_batches=4)
    trainer.fit(module)
    return {
        "evaluate": lambda: trainer.validate(module, range(4), verbose=False),
        "save": lambda: trainer.save_checkpoint(folder / "last.ckpt"),
    }


CONTENDERS = {
    "fsdp2": _fsdp2,
    "deepspeed": partial(_script, "deepspeed"),
    "shoal": _shoal,
    "shoal-script": partial(_script, "shoal.deepspeed"),
    "shoal-trainer": _trainer,
    "shoal-lightning": _lightning,
}
_IMPORTS = {"fsdp2": "torch.distributed.fsdp", "deepspeed": "deepspeed"}
_IMPORTS |= {"shoal-trainer": "shoal.integrations.transformers"}
_IMPORTS |= {"shoal-lightning": "shoal.integrations.lightning"}


def measure(name: str, folder: Path) -> dict[str, float]:
    """Set-up goes to the end of the first step, since contenders put off different things."""
    contenders.accommodate_peers()
    import_module(_IMPORTS.get(name, "shoal.deepspeed"))
    dist.init_process_group("gloo")
    model, batch = SETTING.workload.build().train(), SETTING.workload.batch(0, dist.get_rank())
    operations: Operations = {"generate": lambda: _generate(model, batch)}
    found = {
        "set-up": seconds_of(lambda: operations.update(CONTENDERS[name](model, batch, folder)))
    }
    for operation in (each for each in OPERATIONS if each in operations):
        times = []
        for _ in range(5):
            if operation == "save" and dist.get_rank() == 0:  # nobody writes over an earlier one
                shutil.rmtree(folder)
                folder.mkdir()
                os.sync()
            times.append(seconds_of(operations[operation]))
        found[operation] = min(times)  # fresh memory and the disk make some much slower
    time.sleep(0.2)  # a Gloo thread that still needs the GIL at exit aborts the process
    return found


def _command_seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    print(f"| Milliseconds | {' | '.join(OPERATIONS)} |\n|---|{'--:|' * len(OPERATIONS)}")
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            found = shoal.launch(measure, 2, name, Path(folder))[0]
        figures = (f"{found[each] * 1000:.0f}" if each in found else "" for each in OPERATIONS)
        print(f"| {name} | {' | '.join(figures)} |", flush=True)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print("import torch.distributed as dist; dist.init_process_group('gloo')", file=script)
        script.flush()
        for command in (
            ("shoal", "--help"),
            ("shoal", "run", "-n2", script.name),
            ("torch.distributed.run", "--help"),
            ("torch.distributed.run", "--standalone", "--nproc-per-node=2", script.name),
        ):
            seconds = statistics.median(_command_seconds("-m", *command) for _ in range(3))
            print(f"{' '.join(command[:2])}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
