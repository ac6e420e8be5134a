"""The models and data that every contender trains."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal.demo.model import GPT
from shoal.losses import causal_lm


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    blocks: str  # the module list whose members FSDP2 shards one by one
    vocabulary: int
    rows: int  # for each data rank
    length: int

    def batch(self, step: int, rank: int) -> Tensor:
        generator = torch.Generator().manual_seed(step * 1000 + rank)
        return torch.randint(self.vocabulary, (self.rows, self.length + 1), generator=generator)


def next_token_loss(model: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    return causal_lm(model, tokens)[0]


def _gpt() -> nn.Module:
    return GPT(vocabulary=16384, context=128, width=512, depth=8, heads=8)


def _gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=8192, num_hidden_layers=8, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


WORKLOADS = {
    "llama": Workload(_llama, "model.layers", vocabulary=8192, rows=2, length=128),
    "llama-4x512": Workload(_llama, "model.layers", vocabulary=8192, rows=4, length=512),
    "gpt": Workload(_gpt, "blocks", vocabulary=16384, rows=2, length=128),
    "gpt-8x64": Workload(_gpt, "blocks", vocabulary=16384, rows=8, length=64),
    "gpt2": Workload(_gpt2, "transformer.h", vocabulary=50257, rows=1, length=128),
}
