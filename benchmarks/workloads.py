"""The models and data that every contender trains."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from examples.mnist import Net
from shoal.demo.model import GPT
from shoal.losses import causal_lm, classification, cross_entropy


def loss_of(model: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    if not batch.is_floating_point():
        return causal_lm(model, batch)[0]
    return classification(model, (batch, torch.arange(len(batch), device=batch.device) % 10))[0]


def _translation(model: Callable[..., Any], batch: Tensor) -> Tensor:
    logits = model(batch[:, :-1], decoder_input_ids=batch[:, :-1]).logits
    return cross_entropy(logits, batch[:, 1:])[0]


def _clicks(model: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    return classification(model, (batch, batch[:, 0] % 2))[0]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    blocks: str  # the module lists whose members FSDP2 shards one by one
    vocabulary: int
    rows: int  # for each data rank
    length: int
    loss: Callable[[Any, Tensor], Tensor] = loss_of

    def batch(self, step: int, rank: int) -> Tensor:
        generator = torch.Generator().manual_seed(step * 1000 + rank)
        return torch.randint(self.vocabulary, (self.rows, self.length + 1), generator=generator)


@dataclass(frozen=True)
class ImageWorkload(Workload):
    """`vocabulary` is the number of classes, and `length` the side of an image."""

    channels: int = 3

    def batch(self, step: int, rank: int) -> Tensor:
        generator = torch.Generator().manual_seed(step * 1000 + rank)
        pixels = torch.randn(
            self.rows, self.length, self.length, self.channels, generator=generator
        )
        return pixels.permute(0, 3, 1, 2)


def _gpt() -> nn.Module:
    return GPT(vocabulary=16384, context=128, width=512, depth=8, heads=8)


def _gpt2(**options: float) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False, **options))


def _llama(vocabulary: int, width: int, inner: int, depth: int, device: str = "cpu") -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    heads = max(width // 128, 8)
    config = LlamaConfig(vocab_size=vocabulary, num_attention_heads=heads, use_cache=False, **sizes)
    with torch.device(device):
        return LlamaForCausalLM(config)


def _resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    return model.to(memory_format=torch.channels_last)


def _smollm2() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(vocab_size=49152, use_cache=False, **sizes, **heads))


def _bert() -> nn.Module:
    """It learns the next token here, which costs what a masked one would."""
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig())


def _vit() -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return ViTForImageClassification(ViTConfig(num_labels=1000, **sizes))


def _t5() -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    return T5ForConditionalGeneration(T5Config(use_cache=False))


def _lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(_smollm2(), LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))


class _Recommender(nn.Module):
    """Nearly all of its 51M parameters are in tables, of which a step reads few rows."""

    def __init__(self, rows: int = 100_000, fields: int = 8, width: int = 64) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.top = nn.Sequential(nn.Linear(fields * width, 256), nn.ReLU(), nn.Linear(256, 2))

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(torch.cat([table(ids[:, n]) for n, table in enumerate(self.tables)], 1))


def _cnn() -> nn.Module:
    return Net().to(memory_format=torch.channels_last)


_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # as in pretraining
_SMALL = partial(_llama, 8192, 512, 1376, 8)
_LARGE = partial(_llama, 32000, 2048, 5632, 27)
_LARGEST = partial(_llama, 32000, 4096, 11008, 32, "meta")

WORKLOADS = {
    "cnn": ImageWorkload(_cnn, "", vocabulary=10, rows=32, length=28, channels=1),
    "resnet18": ImageWorkload(_resnet18, "resnet.encoder.stages", 1000, rows=8, length=224),
    "resnet18-small": ImageWorkload(_resnet18, "resnet.encoder.stages", 1000, rows=64, length=32),
    "vit": ImageWorkload(_vit, "vit.layers", 1000, rows=2, length=224),
    "bert": Workload(_bert, "bert.encoder.layer", vocabulary=30522, rows=2, length=128),
    "smollm2": Workload(_smollm2, "model.layers", vocabulary=49152, rows=1, length=128),
    "lora": Workload(_lora, "base_model.model.model.layers", 49152, rows=1, length=128),
    "t5": Workload(_t5, "encoder.block decoder.block", 32128, 2, 64, loss=_translation),
    "narrow": Workload(partial(GPT, 1024, 128, 128, 24, 4), "blocks", 1024, rows=2, length=128),
    "tables": Workload(_Recommender, "tables", 100_000, rows=1024, length=7, loss=_clicks),
    "gpt-32x128": Workload(_gpt, "blocks", vocabulary=16384, rows=32, length=128),
    "llama": Workload(_SMALL, "model.layers", vocabulary=8192, rows=2, length=128),
    "llama-4x512": Workload(_SMALL, "model.layers", vocabulary=8192, rows=4, length=512),
    "gpt": Workload(_gpt, "blocks", vocabulary=16384, rows=2, length=128),
    "gpt-8x64": Workload(_gpt, "blocks", vocabulary=16384, rows=8, length=64),
    "gpt2": Workload(_gpt2, "transformer.h", vocabulary=50257, rows=1, length=128),
    "gpt2-32x1024": Workload(
        partial(_gpt2, **_NO_DROPOUT), "transformer.h", 50257, rows=32, length=1024
    ),
    "llama-1.5b": Workload(_LARGE, "model.layers", vocabulary=32000, rows=4, length=1024),
    "llama-7b": Workload(_LARGEST, "model.layers", vocabulary=32000, rows=4, length=1024),
}
