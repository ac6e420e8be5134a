"""One step through each interface that users call: a script, Trainer and Lightning."""

import ctypes
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shoal
from benchmarks import contenders
from benchmarks.contenders import Contender, Setting, Step
from benchmarks.workloads import loss_of

_M_ARENA_MAX = -8
Loop = Callable[[Callable[[], Tensor], list[Tensor]], None]


def _stepping(loop: Loop) -> Step:
    """A framework runs its own loop, so it gets a thread, and waits in it for each batch.

    It asks for a batch as it needs the loss, so a step spans all else that the loop does.
    """
    batches, results, losses = queue.SimpleQueue(), queue.SimpleQueue(), [torch.zeros(())]

    def next_batch() -> Tensor:
        results.put(losses.pop())
        return batches.get()

    def run() -> None:
        try:
            loop(next_batch, losses)
        except BaseException as error:
            results.put(error)

    def step(batch: Tensor | None) -> Tensor:
        if batch is not None:
            batches.put(batch)
        if isinstance(result := results.get(), BaseException):
            raise result
        return result

    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # the main thread's heap, as in real use
    threading.Thread(target=run, daemon=True).start()
    step(None)
    return step


def _by_hand(model: nn.Module, setting: Setting, stage: int) -> Step:
    config = shoal.Config(zero=stage, precision=setting.precision, clip_norm=setting.clip_norm)
    engine = shoal.Engine(model, contenders.adamw(model), config)

    def step(batch: Tensor) -> Tensor:
        engine.backward(loss_of(model, batch))
        return engine.step().loss

    return step


def _trainer(model: nn.Module, setting: Setting, stage: int) -> Step:
    from transformers import TrainingArguments

    from shoal.integrations.transformers import Trainer

    def loop(next_batch: Callable[[], Tensor], losses: list[Tensor]) -> None:
        class Fed(Trainer):
            def compute_loss(self, model: nn.Module, *_: Any, **__: Any) -> Tensor:
                losses.append((loss := loss_of(model, next_batch())).detach())
                return loss

        options = {"max_grad_norm": setting.clip_norm or 0, "bf16": setting.precision == "bf16"}
        options |= {"use_cpu": setting.device.type == "cpu", "remove_unused_columns": False}
        options |= {"save_strategy": "no", "disable_tqdm": True, "max_steps": 10**6}
        args = TrainingArguments(tempfile.gettempdir(), learning_rate=1e-4, **options)
        rows = [{"input_ids": [0]}] * 10**5
        Fed(model, args, train_dataset=rows, shoal_config=shoal.Config(zero=stage)).train()

    return _stepping(loop)


def _lightning(model: nn.Module, setting: Setting, stage: int) -> Step:
    import lightning

    from shoal.integrations.lightning import ShoalStrategy

    def loop(next_batch: Callable[[], Tensor], losses: list[Tensor]) -> None:
        class Fed(lightning.LightningModule):
            def training_step(self, _: Any) -> Tensor:
                losses.append((loss := loss_of(self.model, next_batch())).detach())
                return loss

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return contenders.adamw(self)

            def train_dataloader(self) -> Iterator[int]:
                return iter(range(10**6))

        (module := Fed()).model = model
        config = shoal.Config(zero=stage, precision=setting.precision, clip_norm=setting.clip_norm)
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        options = {"devices": devices, "num_nodes": dist.get_world_size() // devices}
        options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        lightning.Trainer(strategy=ShoalStrategy(config), max_epochs=1, **options).fit(module)

    return _stepping(loop)


_WAYS = {
    "by-hand": _by_hand,
    "script": partial(contenders.deepspeed_step, package="shoal.deepspeed"),
    "trainer": _trainer,
    "lightning": _lightning,
}
CONTENDERS = {}
for _stage in (2, 3):
    for _name in (f"deepspeed-{_stage}", f"shoal-{_stage}"):
        CONTENDERS[_name] = contenders.CONTENDERS[_name]
    for _name, _way in _WAYS.items():
        CONTENDERS[f"shoal-{_stage}-{_name}"] = Contender(partial(_way, stage=_stage), f"{_stage}")
