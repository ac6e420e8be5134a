import argparse
import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shoal
import shoal.deepspeed as deepspeed
from shoal.checkpoint.export import export_checkpoint
from shoal.checkpoint.reader import Checkpoint
from shoal.errors import CheckpointError, ShoalError
from tests.deepspeed.scripts import Language, config_of, ours, start, token_loss, train
from tests.reference import assert_same_on_all_ranks, share_of, tokens


def test_names_import_by_their_paths_and_the_rest_say_what_to_use():
    from shoal.deepspeed.checkpoint.utils import clone_tensors_for_torch_save
    from shoal.deepspeed.moe.layer import MoE
    from shoal.deepspeed.ops.adam import DeepSpeedCPUAdam
    from shoal.deepspeed.runtime.zero.partition_parameters import GatheredParameters

    assert GatheredParameters is deepspeed.zero.GatheredParameters
    assert type(DeepSpeedCPUAdam(nn.Linear(1, 1).parameters())) is torch.optim.AdamW
    clone = clone_tensors_for_torch_save({"w": torch.zeros(1000)[:2]})["w"]
    assert clone.untyped_storage().nbytes() == 8
    assert deepspeed.comm.all_reduce is dist.all_reduce
    assert deepspeed.get_accelerator().device_name() in ("cpu", "cuda")
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    assert parser.parse_args(["--deepspeed", "--deepspeed_config=a"]).deepspeed_config == "a"
    for use in (MoE, deepspeed.init_inference, lambda: deepspeed.ops.transformer):
        with pytest.raises(ShoalError, match=r"does not have DeepSpeed's .* Use "):
            use()


def anonymous_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def test_init_builds_the_same_model_with_no_copy_in_any_ranks_memory(pools):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
        model.append(copy.deepcopy(model[0]))
        with deepspeed.zero.GatheredParameters(model[1].weight, modifier_rank=0):
            model[1].weight.data *= 2
        model.extra = nn.Parameter(torch.randn(40000))
        return model

    def body():
        before = anonymous_bytes()
        with deepspeed.zero.Init():
            model = build()
        assert anonymous_bytes() - before < 32 << 20  # of 128 MiB
        expected = build()
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        with deepspeed.zero.GatheredParameters(model[0].parameters(), modifier_rank=1):
            for mine, theirs in zip(model[0].parameters(), expected[0].parameters(), strict=True):
                mine.data += dist.get_rank()
                theirs.data += 1
        engine = deepspeed.initialize(model=model, config=config_of(3))[0]
        assert_close(engine.shoal.full_state_dict(), expected.state_dict(), rtol=0, atol=0)

    pools(2).run(body)


def test_gathered_parameters_can_be_read_by_one_rank_and_edited_by_another(some_layout):
    def body(config):
        torch.manual_seed(0)
        model, ids = Language(), tokens(0)
        expected = {name: each.clone() for name, each in model.state_dict().items()}
        engine = shoal.Engine(model, torch.optim.SGD(model.parameters()), config)
        with deepspeed.zero.GatheredParameters(model.parameters()):
            if dist.get_rank() == 0:
                assert_close(model.state_dict(), expected)
            dist.barrier()
        with deepspeed.zero.GatheredParameters(model.inner.weight, modifier_rank=1):
            model.inner.weight.data.fill_(dist.get_rank() / 2)
            with deepspeed.zero.GatheredParameters(model.inner.parameters(), modifier_rank=1):
                model.inner.bias.data.fill_(dist.get_rank())
            assert model(ids).isfinite()  # the other weights still come when they are needed
        expected["inner.weight"].fill_(0.5), expected["inner.bias"].fill_(1)
        assert_close(engine.full_state_dict(), expected)
        with pytest.raises(ShoalError, match="different parameters"):
            chosen = [model.inner.weight if dist.get_rank() else model.inner.bias]
            engine.gathered(chosen).__enter__()

    some_layout.run(body)


def test_zero_grad_and_checkpointing_change_nothing_from_stage_two(pools):
    def body():
        engine = start(ours(), config_of(2))
        for number in range(6):
            engine.optimizer.zero_grad(), engine.module.zero_grad(), engine.zero_grad()
            ids = share_of(tokens(number % 5, rows=6))
            engine.backward(deepspeed.checkpointing.checkpoint(engine, ids))
            engine.step()
        train(plain := start(ours(), config_of(2)), 3)
        assert_close(engine.shoal.full_state_dict(), plain.shoal.full_state_dict())

    pools(2).run(body)


def test_tags_resume_and_keep_their_moment(pools, tmp_path):
    config = config_of(3, bf16={"enabled": True}, scheduler={"type": "WarmupLR"})

    def body():
        engine = start(ours(), config)
        with pytest.warns(UserWarning, match="none is loaded"):
            assert engine.load_checkpoint(tmp_path) == (None, None)
        for _ in range(2):
            train(engine, 2)
            engine.save_checkpoint(tmp_path, "best", {"epoch": 7}, exclude_frozen_parameters=True)
        assert not engine.shoal._keeper._last_words
        expected, weights = train(engine, 2), engine.shoal.full_state_dict()
        engine.save_16bit_model(tmp_path)
        saved = torch.load(tmp_path / "pytorch_model.bin")
        assert_close(saved["head.weight"], weights["head.weight"].bfloat16())
        assert saved.keys() == weights.keys()

        engine = start(ours(), config)
        engine.load_checkpoint(tmp_path / "best", None, False, load_optimizer_states=False)
        assert engine.lr_scheduler.last_batch_iteration == 3 and not engine.optimizer.state
        assert engine.load_checkpoint(tmp_path)[1]["epoch"] == 7
        assert_close(train(engine, 2), expected, rtol=0, atol=0)
        with pytest.raises(CheckpointError, match="no folder inside"):
            engine.save_checkpoint(tmp_path, "../out")

    pools(2).run(body)
    assert len(list((tmp_path / "best").iterdir())) == 1

    with pytest.raises(CheckpointError, match=r"saved without frozen\.bias"):
        export_checkpoint(Checkpoint.newest_in(tmp_path), tmp_path / "out.safetensors", None)


def test_only_the_ends_of_a_pipeline_need_data(pools):
    def body():
        torch.manual_seed(0)
        layers = [nn.Embedding(29, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 29)]
        batches = [(ids[:, :-1], ids[:, 1:]) for ids in (tokens(0, 6), tokens(1, 6))]
        logits = [nn.Sequential(*layers)(inputs).detach() for inputs, _ in batches]
        expected = sum(token_loss(a, b[1]) for a, b in zip(logits, batches, strict=True)) / 2
        model = deepspeed.PipelineModule(layers, 3, loss_fn=token_loss)
        engine = deepspeed.initialize(model=model, config=config_of(1))[0]
        reads = engine.is_first_stage() or engine.is_last_stage()
        found = engine.eval_batch(iter(batches) if reads else None, return_logits=True)
        assert_close(found, (expected, logits[-1]))
        assert_close(loss := engine.train_batch(iter(batches) if reads else None), expected)
        assert_same_on_all_ranks(loss)

    pools(3).run(body)
