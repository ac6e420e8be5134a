import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shoal
from shoal.checkpoint.export import export_checkpoint
from shoal.checkpoint.reader import Checkpoint
from shoal.errors import CheckpointError
from shoal.losses import causal_lm
from tests.reference import FP32, Twins, adamw, config_of, gpt, tokens
from tests.test_transformers import build, own_loss, with_lora
from tests.zero.test_fill import on_meta


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_loads_strictly_into_a_plain_model(layout, tmp_path):
    def model():
        made = gpt()
        made.positions.requires_grad_(False)
        made.register_buffer("table", torch.rand(3) * 257)
        return made

    def body(config):
        twins = Twins(config, model).train(2, tokens, causal_lm)
        twins.engine.export(tmp_path / "a.safetensors")
        (loaded := model()).load_state_dict(safetensors.torch.load_file(tmp_path / "a.safetensors"))
        assert_close(loaded(tokens(5)[:, 1:]), twins.plain(tokens(5)[:, 1:]), **FP32)
        twins.engine.export(tmp_path / "b.safetensors", torch.bfloat16)
        narrow = safetensors.torch.load_file(tmp_path / "b.safetensors")
        assert narrow["norm.bias"].dtype == torch.bfloat16 and torch.equal(
            narrow["table"], loaded.table
        )
        engine = Twins(config, model).engine
        engine.load(tmp_path / "a.safetensors")
        assert_close(engine.full_state_dict(), loaded.state_dict(), rtol=0, atol=0)

    layout.run(body)


@pytest.mark.parametrize("family", ["gpt2", "t5", "mixtral"])
def test_from_pretrained_loads_a_folder_in_shards_or_whole(some_layout, tmp_path, family):
    def body(config):
        twins = Twins(config, lambda: build(family)).train(1, tokens, own_loss)
        for largest in (10_000, 10**9):
            with mock.patch("shoal.checkpoint.export.LARGEST_SHARD", largest):
                twins.engine.export(tmp_path / "out")
            loaded, report = type(twins.plain).from_pretrained(
                tmp_path / "out", output_loading_info=True
            )
            assert not any(report.values())
            assert_close(own_loss(loaded, tokens(3)), own_loss(twins.plain, tokens(3)), **FP32)
            assert (len(list((tmp_path / "out").glob("model*"))) > 2) == (largest == 10_000)
        saved = twins.engine.save(tmp_path / "run").result()
        export_checkpoint(Checkpoint(saved), offline := tmp_path / str(dist.get_rank()), None)
        assert contents(offline) == contents(tmp_path / "out")

    some_layout.run(body, units=None)


def test_peft_exports_the_adapter_alone(some_layout, tmp_path):
    def body(config):
        import peft

        twins = Twins(config, lambda: with_lora(build("llama")), adamw).train(2, tokens, causal_lm)
        twins.engine.export(tmp_path)
        assert contents(tmp_path).keys() == {"adapter_config.json", "adapter_model.safetensors"}
        torch.manual_seed(0)
        loaded = peft.PeftModel.from_pretrained(build("llama"), tmp_path)
        assert_close(loaded(tokens(3)).logits, twins.plain(tokens(3)).logits, **FP32)
        twins.model.lm_head.requires_grad_(True)
        with pytest.raises(CheckpointError, match=r"would lose .*lm_head"):
            twins.engine.export(tmp_path)

    some_layout.run(body, units=None)


@pytest.mark.parametrize("family", ["gpt2", "gpt2 body", "mixtral", "lora"])
def test_a_meta_model_loads_from_a_hugging_face_folder(some_layout, tmp_path, family):
    def make(adapted=False):
        model = build({"lora": "llama", "gpt2 body": "gpt2"}.get(family, family))
        return with_lora(model) if adapted and family == "lora" else model

    plain = make()
    (plain.transformer if family == "gpt2 body" else plain).save_pretrained(
        tmp_path, max_shard_size=9000
    )
    expected = plain(tokens(0)).logits.detach()

    def body(config):
        model = on_meta(lambda: make(adapted=True))
        shoal.Engine(model, adamw(model), config).load(tmp_path)
        assert_close(model(tokens(0)).logits, expected)

    some_layout.run(body, units=None)


def test_other_peoples_weights_are_never_deleted_or_followed_outside(pools, tmp_path):
    build("gpt2").save_pretrained(tmp_path, max_shard_size=9000)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    before = contents(tmp_path)

    def body():
        engine = shoal.Engine(build("gpt2"), None, config_of())
        with pytest.raises(CheckpointError, match="holds other weights"):
            engine.export(tmp_path)
        with pytest.raises(CheckpointError, match="points outside"):
            engine.load(tmp_path)

    pools(2).run(body)
    assert contents(tmp_path) == before


def test_exports_and_loads_that_would_mislead_are_refused(pools, tmp_path):
    def body():
        import peft

        plain = shoal.Engine(build("llama"), None, config_of())
        plain.export(tmp_path / "base")
        options = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
        dora = shoal.Engine(peft.get_peft_model(build("llama"), options), None, config_of())
        with pytest.raises(CheckpointError, match="initialised from the base weights"):
            dora.load(tmp_path / "base")
        shoal.Engine(with_lora(build("llama")), None, config_of()).export(tmp_path / "adapter")
        with pytest.raises(CheckpointError, match="holds an adapter"):
            plain.export(tmp_path / "adapter")
        with pytest.raises(CheckpointError, match=r"name a \.safetensors file"):
            plain.export(tmp_path / "model.pt")

    pools(1).run(body)
