"""Sets up rank 0 of a large job and takes a step, with no other ranks and no arithmetic.

The process group is torch's fake one, and every other rank is taken to say what this one says.
Torch's FakeTensor cannot change its class or lend out its storage, as the engine's weights do. So
these are ordinary tensors whose memory is never touched: each operation gives a shape and no more.
"""

import argparse
import resource
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import LlamaConfig, LlamaForCausalLM

import shoal
from shoal.comm import mesh, post, roll, transport
from shoal.tensor import checks

SMALL = 1 << 12  # elements; counts and flags are really computed
LLAMAS = {"tiny": (256, 512, 4, 8), "70b": (8192, 28672, 80, 64), "405b": (16384, 53248, 126, 128)}


class Hollow(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        small = all(each.numel() <= SMALL or each.dtype == torch.uint8 for each in tensors)
        if func.is_view or name.startswith(("empty", "new_empty", "set_")) or (tensors and small):
            return func(*args, **kwargs)
        if not tensors and name not in ("full", "zeros", "ones"):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            written = kwargs.get("out", args[0])
            if isinstance(written, Tensor) and written.numel() <= SMALL:
                written.zero_()  # or it would keep the NaN that marks a weight as unset
            return written if func._schema.returns else None
        if name == "equal":
            return True
        on_meta = tree_map_only(Tensor, lambda each: _like(each, "meta"), (args, kwargs))
        on_meta[1].update({"device": "meta"} if "device" in kwargs else {})
        return tree_map_only(Tensor, _made, func(*on_meta[0], **on_meta[1]))


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _made(meta: Tensor) -> Tensor:
    return _like(meta, "cpu").zero_() if meta.numel() <= SMALL else _like(meta, "cpu")


class Echo(transport.Paired):
    def _swap(self, sends: dict[int, Tensor], receives: dict[int, Tensor], tag: int = 0) -> None:
        for sent, received in zip(sends.values(), receives.values(), strict=False):
            if sent.dtype == torch.uint8 and sent.shape == received.shape:
                received.numpy()[:] = sent.numpy()

    def gather(self, whole: Tensor, bounds: Any) -> None:
        transport.Native.gather(self, whole, bounds)  # type: ignore[arg-type]

    def reduce(self, whole: Tensor, bounds: Any, into: Tensor, add: bool = False) -> None:
        transport.Native.reduce(self, whole, bounds, into, add)  # type: ignore[arg-type]

    def all_reduce(self, whole: Tensor) -> None:
        dist.all_reduce(whole, group=self._group)


class NextStage(post.Post):
    """Answers each forward pass with gradients of the right shapes."""

    def expect(self, counts: Any) -> None:
        self._sent: list[list[Tensor]] = []

    def send(self, peer: int, key: str, letter: post.Letter) -> None:
        self._sent.append([each for each in letter.tensors if each.requires_grad])

    def receive(self, peer: int, key: str) -> post.Letter:
        tensors = [torch.empty_like(each) for each in self._sent.pop(0)]
        return post.Letter([1.0, list(range(len(tensors)))], tensors)


def simulate(model: str, ranks: int, pipeline: int, tensor: int, sequence: int) -> str:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    sizes = dict(zip(names, LLAMAS[model], strict=True))
    with torch.device("meta"):
        llama = LlamaForCausalLM(LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes))
    layout = {"zero": 3, "pipeline": pipeline, "tensor": tensor, "micro_batches": 2}
    layout |= {"schedule": "1f1b"} if pipeline > 1 else {}
    config = shoal.Config(precision="bf16", kernels="stock", device="cpu", **layout)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    groups, on_the_host = dist.new_subgroups_by_enumeration, mock.Mock(hosts=range(ranks))
    on_the_host.joins_any = lambda _: False
    with ExitStack() as stack:
        for owner, name, value in (
            (mesh, "Paired", Echo),
            (mesh, "Post", NextStage),
            (mesh, "Host", lambda *_: on_the_host),
            (mesh, "start_watchdog", lambda *_: None),
            (roll, "_disable_current_modes", ExitStack),
            (checks, "_disable_current_modes", ExitStack),
            (dist, "new_subgroups_by_enumeration", lambda each, **_: groups(each, backend="fake")),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(Hollow())
        start = time.process_time()
        engine = shoal.Engine(llama, torch.optim.AdamW(llama.parameters()), config)
        ready = time.process_time()
        engine.train_step(torch.zeros(2, sequence + 1, dtype=torch.int64), shoal.losses.causal_lm)
        seconds = f"set-up {ready - start:.1f} s, step {time.process_time() - ready:.1f} s"
        state = engine.memory().this_rank / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{ranks} ranks: {seconds}, {peak:.0f} MiB used, {state:.2f} GiB of state"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=LLAMAS)
    for name, default in (("ranks", 1024), ("pipeline", 4), ("tensor", 8), ("sequence", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    print(simulate(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
