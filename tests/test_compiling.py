"""Compiled blocks against one plain process. The graphs run as they are, to need no compiler."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

from shoal.losses import causal_lm
from tests.reference import Twins, adamw, config_of, gathered_units, gpt, tokens
from tests.tensor.test_tensor import GPT_PLAN
from tests.test_transformers import build, own_loss, with_lora


@contextmanager
def counting_graphs():
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or graph,
        bw_compiler=lambda graph, _: graph,
    )
    torch.compiler.reset()
    counters.clear()
    with mock.patch("torch.compile", partial(torch.compile, backend=backend)):
        yield graphs
    torch.compiler.reset()


def even(step):
    return tokens(step, 8)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(("gpt", {"zero": zero}) for zero in range(4)),
        ("gpt", {"precision": "bf16", "recompute": True}),
        ("gpt", {"pipeline": 2}),
        ("gpt", {"offload": "all"}),
        ("gpt2", {}),
        ("lora", {}),
    ],
    ids=str,
)
def test_all_blocks_share_one_graph_with_no_break(pools, family, options):
    make = {"gpt": gpt, "gpt2": partial(build, "gpt2"), "lora": lambda: with_lora(build("llama"))}[
        family
    ]
    config = config_of(
        **({"compile": True, "zero": 3, "transport": "collective", "micro_batches": 2} | options)
    )

    def body():
        with counting_graphs() as graphs:
            twins = Twins(config, make, adamw).train(
                3, even, causal_lm if family == "gpt" else own_loss
            )
            # Under LoRA, the first block's input alone needs no gradient.
            assert len(graphs) == 1 + (family == "lora") and not counters["graph_break"]
            assert not gathered_units(twins.engine)

    pools(2).run(body)


def test_compiled_blocks_let_their_weights_go_at_stage_3(pools):
    def body():
        with counting_graphs():
            config = config_of(compile=True, zero=3, transport="collective", units="blocks.?")
            twins, held = Twins(config, gpt), []
            twins.model.blocks[0].register_forward_hook(
                lambda block, *_: held.append(
                    torch.multiprocessing.reductions.StorageWeakRef(
                        block.up.weight._slot.unit.weights.untyped_storage()
                    )
                )
            )
            loss = causal_lm(twins.model, even(0))
            assert held[0].expired()
            twins.engine.backward(*loss)
            twins.follow(twins.engine.step(), causal_lm(twins.plain, even(0))[0])

    pools(2).run(body)


def test_with_tensor_parallelism(pools):
    def body():
        with counting_graphs() as graphs:
            twins = Twins(config_of(compile=True, tensor=2, tensor_plan=GPT_PLAN), gpt)
            twins.train(1, even, causal_lm)
            count = len(graphs)
            twins.train(2, even, causal_lm)
            assert 0 < count == len(graphs)

    pools(2).run(body)
