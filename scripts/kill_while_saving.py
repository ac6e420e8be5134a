"""Kills a job that saves all the time, at random moments, and loads what is left after each."""

import argparse
import ctypes
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # an optimizer's first use imports it, which each forked rank would repeat
import torch.distributed as dist
import xxhash
from torch import nn

import shoal

FORK = multiprocessing.get_context("fork")


def resumed_engine(folder: Path) -> shoal.Engine:
    """Fails unless the weights are exactly those that were saved at that step."""
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    model[0].requires_grad_(False)
    engine = shoal.Engine(
        model, torch.optim.AdamW(model.parameters()), shoal.Config(zero=3, device="cpu")
    )
    expected = engine.load(folder, missing_ok=True)
    assert expected == (fingerprint(engine) if engine.steps else None)
    return engine


def fingerprint(engine: shoal.Engine) -> list[object]:
    weights = engine.full_state_dict().values()
    return [engine.steps, *(xxhash.xxh3_64_hexdigest(each.numpy().data) for each in weights)]


def save_for_ever(folder: Path, durable: ctypes.c_int) -> None:
    engine = resumed_engine(folder)
    while True:
        engine.train_step(torch.randn(4, 512), lambda model, rows: model(rows).square().mean())
        if engine.steps % 3 == 0:
            engine.model[0].bias.data.add_(0.01)  # so that frozen weights are written again too
        engine.save(folder, fingerprint(engine), keep=1).result()
        durable.value = engine.steps


def check(folder: Path, durable: ctypes.c_int) -> None:
    assert resumed_engine(folder).steps >= durable.value > 0


def start(job: Callable[..., None], ranks: int, scratch: str, *args: object) -> list:
    store = os.path.join(tempfile.mkdtemp(dir=scratch), "store")

    def run(rank: int) -> None:
        dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=ranks)
        job(*args)

    processes = [FORK.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, dice = parser.parse_args().kills, random.Random(0)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    durable, whole, interrupted = FORK.RawValue("i", 0), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoints")
        for _ in range(kills):
            before, ranks = durable.value, start(save_for_ever, 2, scratch, folder, durable)
            while durable.value == before and all(rank.is_alive() for rank in ranks):
                time.sleep(0.002)
            time.sleep(dice.uniform(0, 0.1))
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.join()
            interrupted += any(folder.glob("*/shoal-unfinished"))
            (checker,) = start(check, 1, scratch, folder, durable)
            checker.join()
            whole += checker.exitcode == 0
    print(f"{kills} kills, {whole} whole checkpoints; {interrupted} kills cut a save short")
    raise SystemExit(whole != kills)


if __name__ == "__main__":
    main()
