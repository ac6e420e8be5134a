"""The model that a name stands for, on the meta device, and a made-up batch that suits it."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shoal.errors import ConfigError
from shoal.losses import causal_lm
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
        raise ConfigError("The model reads tokens, so give the length of a sequence.")
    ids = torch.zeros(2, sequence + 1, dtype=torch.int64)
    if getattr(config, "is_encoder_decoder", False):
        return ids[:, 1:], lambda model, ids: _mean(model(ids, decoder_input_ids=ids))
    predicts_tokens = config is None or model.can_generate()  # type: ignore[operator]
    return (ids, causal_lm) if predicts_tokens else (ids[:, 1:], _any_loss)


def _any_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return _mean(model(batch))


def _mean(output: Any) -> Tensor:
    first = next(each for each in tree_leaves(output) if isinstance(each, Tensor))
    return first.float().log_softmax(-1).mean()
