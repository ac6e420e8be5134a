"""Each suite is a set of contenders that train the same thing on the same ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import contenders, gpu, interfaces, pipelines, tensor


@dataclass(frozen=True)
class Suite:
    contenders: dict[str, contenders.Contender]
    models: tuple[str, ...]
    precisions: tuple[str, ...] = ("fp32",)
    ranks: int = 2
    data_rank: Callable[[int, int], int] = lambda rank, ranks: rank


def _within_stage(rank: int, ranks: int) -> int:
    return rank % (ranks // pipelines.STAGES)


SUITES = {
    "zero": Suite(contenders.CONTENDERS, ("gpt", "gpt2"), ("bf16", "fp32")),
    "interfaces": Suite(interfaces.CONTENDERS, ("gpt",), ("bf16", "fp32")),
    "images": Suite(contenders.ON_IMAGES, ("cnn", "resnet18"), ("bf16", "fp32")),
    "pipeline": Suite(pipelines.ALONE, ("gpt-8x64",), data_rank=_within_stage),
    "pipeline-zero": Suite(pipelines.SHARDED, ("gpt-8x64",), ranks=4, data_rank=_within_stage),
    "tensor": Suite(tensor.SPLIT, ("llama",), data_rank=lambda rank, ranks: 0),
    "recompute": Suite(tensor.RECOMPUTING, ("llama-4x512",), ("bf16", "fp32")),
    "compile": Suite(gpu.COMPILED, ("gpt2-32x1024",), ("bf16",), ranks=1),
    "offload": Suite(gpu.OFFLOADING, ("llama-1.5b",), ("bf16",), ranks=1),
    "offload-7b": Suite(gpu.LARGEST, ("llama-7b",), ("bf16",), ranks=1),
}
