"""The contenders on one GPU: compiled, and with the optimizer's state offloaded."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.contenders import (
    Contender,
    Setting,
    Step,
    deepspeed_config,
    deepspeed_loop,
    deepspeed_step,
    fully_sharded,
    plain_loop,
    shoal_step,
)


def _compiled(model: nn.Module, setting: Setting) -> Step:
    """The loss is compiled with the model, so that its kernels are fused too."""

    @torch.compile
    def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
        logits = model(tokens[:, :-1]).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return plain_loop(model.to(setting.device), setting, setting.precision == "bf16", loss_fn)


def _fsdp2_offloading(model: nn.Module, setting: Setting) -> Step:
    from torch.distributed.fsdp import CPUOffloadPolicy

    policy = CPUOffloadPolicy(pin_memory=setting.device.type != "cpu")
    return plain_loop(fully_sharded(model, setting, False, offload_policy=policy), setting, False)


def _deepspeed_offloading(model: nn.Module, setting: Setting) -> Step:
    import deepspeed

    config = deepspeed_config(setting, stage=2)
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}}
    config["zero_optimization"] |= {
        "offload_optimizer": {"device": "cpu", "pin_memory": True},  # with its own CPU Adam
        "reduce_bucket_size": 200_000_000,
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    return deepspeed_loop(engine[0], setting)


COMPILED = {
    "deepspeed": Contender(partial(deepspeed_step, stage=0), is_peer=True),
    "torch-compile": Contender(_compiled, is_peer=True),
    "shoal": Contender(shoal_step),
    "shoal-compile": Contender(partial(shoal_step, compile=True)),
}
OFFLOADING = {
    "deepspeed": Contender(_deepspeed_offloading, is_peer=True),
    "fsdp2": Contender(_fsdp2_offloading, is_peer=True),
    "shoal": Contender(partial(shoal_step, offload="optimizer")),
}
LARGEST = {"shoal": Contender(partial(shoal_step, offload="optimizer", recompute=True))}
