"""What a plan's arguments stand for: a meta-device model, a made-up batch, and the hardware."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import ConfigError, listing
from shoal.losses import causal_lm
from shoal.operations import tensors_in
from shoal.planner.hardware import GPUS, Hardware
from shoal.planner.rates import measure_hardware
from shoal.structure import is_transformers

LossFunction = Callable[[Any, Any], Any]
Model = nn.Module | Callable[[], nn.Module] | str | os.PathLike[str]


def build(source: Model) -> nn.Module:
    if isinstance(source, nn.Module):
        return source
    make = source if callable(source) else _maker(os.fspath(source))
    with torch.device("meta"):
        model = make()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{source} gave a {type(model).__name__}, not a model.")
    return model


def _maker(name: str) -> Callable[[], nn.Module]:
    module, colon, function = name.partition(":")
    if colon and not os.path.exists(name):
        sys.path.append(os.getcwd())
        try:
            return getattr(import_module(module.removesuffix(".py").replace("/", ".")), function)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise ConfigError(f"Cannot find the function {name}: {error}") from None
        finally:
            sys.path.pop()
    if name.startswith((".", "/", "~")) and not os.path.exists(name):
        raise ConfigError(f"There is no folder {name}.")
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        raise ConfigError(
            f"{name} is neither module:function nor a Hugging Face model that loads: {error}"
        ) from None
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    make = kind._from_config if kind else transformers.AutoModelForCausalLM.from_config
    return lambda: make(config, dtype=torch.float32)


def made_up_batch(model: nn.Module, sequence: int | None) -> tuple[Any, LossFunction]:
    """Tokens, images or vectors, by the kind of the model's first layer."""
    kinds = nn.Embedding | nn.Conv2d | nn.Linear
    first = next((each for each in model.modules() if isinstance(each, kinds)), None)
    config = getattr(model, "config", None) if is_transformers(model) else None
    if isinstance(first, nn.Linear):
        return torch.zeros(2, *[sequence] if sequence else [], first.in_features), _any_loss
    if isinstance(first, nn.Conv2d):
        side = sequence or getattr(config, "image_size", 224)
        return torch.zeros(2, first.in_channels, side, side), _any_loss
    if first is None:
        raise ConfigError("Cannot guess the model's input; give shoal.plan a sample and a loss_fn.")
    if not sequence:
        raise ConfigError("The model reads tokens, so give the length of a sequence (--sequence).")
    has_table = sum(isinstance(each, nn.Embedding) for each in model.modules()) > 1
    if has_table and sequence > (most := getattr(config, "max_position_embeddings", sequence)):
        raise ConfigError(f"The model has {most:,} positions, so it cannot read {sequence:,}.")
    ids = torch.zeros(2, sequence + 1, dtype=torch.int64)
    if getattr(config, "is_encoder_decoder", False):
        return ids[:, 1:], lambda model, ids: _mean(model(ids, decoder_input_ids=ids))
    predicts_tokens = config is None or model.can_generate()  # type: ignore[operator]
    return (ids, causal_lm) if predicts_tokens else (ids[:, 1:], _any_loss)


def _any_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return _mean(model(batch))


def _mean(output: Any) -> Tensor:
    first = tensors_in(output)[0]
    return first.float().log_softmax(-1).mean()


def hardware_named(device: str | os.PathLike[str] | Hardware) -> Hardware:
    if isinstance(device, Hardware):
        return device
    if (name := os.fspath(device).lower()) in GPUS:
        return GPUS[name]
    if name == "cpu" or (name == "cuda" and torch.cuda.is_available()):
        return measure_hardware(torch.device(name))
    try:
        figures = json.loads(Path(device).read_bytes())["hardware"]
        hardware = Hardware(**{each.name: figures[each.name] for each in fields(Hardware)})
        numbers = [hardware.memory, hardware.devices_per_host, hardware.bandwidth]
        numbers += [hardware.within_host, hardware.between_hosts, hardware.flops["fp32"]]
        if min(numbers) <= 0:
            raise ValueError("a figure is not above 0")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"The device {os.fspath(device)!r} is none of cpu, {listing(GPUS, len(GPUS))}, nor a "
            f"file from `shoal doctor --json` ({error!r})."
        ) from None
    return hardware
