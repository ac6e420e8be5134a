"""Times checkpoints of the 34M GPT: the stall, the time until the data is durable, and loading."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shoal
from benchmarks.contenders import Setting, accommodate_peers, adamw, deepspeed_engine, fully_sharded
from benchmarks.workloads import WORKLOADS, loss_of

SETTING = Setting(WORKLOADS["gpt"], "bf16")
Wait = Callable[[], object]
Contender = tuple[Callable[[Path], Wait], Callable[[Path], object]]  # save, and load


def _shoal(model: torch.nn.Module, batch: torch.Tensor) -> Contender:
    engine = shoal.Engine(model, adamw(model), shoal.Config(zero=3, precision="bf16", device="cpu"))
    engine.train_step(batch, loss_of)
    return lambda folder: engine.save(folder).result, engine.load


def _deepspeed(model: torch.nn.Module, batch: torch.Tensor) -> Contender:
    engine = deepspeed_engine(model, SETTING, stage=3)
    engine.backward(loss_of(engine, batch))
    engine.step()

    def save(folder: Path) -> Wait:
        engine.save_checkpoint(folder)
        return os.sync  # it leaves its files in the page cache

    return save, engine.load_checkpoint


def with_dcp(model: torch.nn.Module, batch: torch.Tensor, setting: Setting = SETTING) -> Contender:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    optimizer = adamw(fully_sharded(model, setting, reshard=True))
    loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    group = dist.new_group(backend="gloo")  # its thread must not share the ranks' own

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def load(folder: Path) -> None:
        dcp.load(loaded := state(), checkpoint_id=folder)
        parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
        set_state_dict(model, optimizer, **parts)

    return lambda to: dcp.async_save(state(), checkpoint_id=to, process_group=group).result, load


def _disk(model: torch.nn.Module, batch: torch.Tensor) -> Contender:
    """The same number of bytes, written and synced with nothing else to do."""
    size = 12 * sum(each.numel() for each in model.parameters()) // dist.get_world_size()
    content = os.urandom(size)

    def save(folder: Path) -> Wait:
        folder.mkdir(exist_ok=True)
        with open(folder / str(dist.get_rank()), "wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        return lambda: None

    return save, lambda folder: (folder / str(dist.get_rank())).read_bytes()


CONTENDERS = {"disk": _disk, "deepspeed-3": _deepspeed, "dcp-async": with_dcp, "shoal-3": _shoal}


def measure(name: str, scratch: Path, repeats: int) -> list[list[float]]:
    accommodate_peers()
    dist.init_process_group("gloo")
    model = SETTING.workload.build()
    count = sum(each.numel() for each in model.parameters())
    save, load = CONTENDERS[name](model, SETTING.workload.batch(0, dist.get_rank()))
    rows = []
    for repeat in range(repeats):
        folder = scratch / f"{name}-{repeat}"
        os.sync()
        dist.barrier()
        start = time.perf_counter()
        wait = save(folder)
        stalled = time.perf_counter() - start
        wait()
        durable = time.perf_counter() - start
        dist.barrier()
        start = time.perf_counter()
        load(folder)
        dist.all_reduce(
            row := torch.tensor([stalled, durable, time.perf_counter() - start]), dist.ReduceOp.MAX
        )
        if dist.get_rank() == 0:
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            rows.append([*(row * 1000).tolist(), size / count])
            shutil.rmtree(folder)
    time.sleep(0.2)  # a Gloo thread that still needs the GIL at exit aborts the process
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    print("| | Stall, ms | Durable, ms | Load, ms | Bytes a parameter | First stall, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            rows = shoal.launch(measure, 2, name, Path(scratch), options.repeats)[0]
        stall, durable, load, size = map(statistics.median, zip(*rows, strict=True))
        print(
            f"| {name} | {stall:.0f} | {durable:.0f} | {load:.0f} | {size:.2f} | {rows[0][0]:.0f} |"
        )


if __name__ == "__main__":
    main()
