"""Unmodified Transformers and PEFT models."""

import pytest
import torch
from torch.testing import assert_close

import shoal
from shoal.losses import causal_lm, classification
from tests.reference import Twins, adamw, gpt, sgd, tokens


def build(family, depth=3):
    import transformers as hf

    if family == "gpt2":
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        sizes = {"n_embd": 16, "n_layer": depth, "n_head": 2, "n_positions": 16}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=29, **sizes, **no_dropout))
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(vocab_size=29, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        return hf.T5ForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": depth}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if family == "bert":
        config = hf.BertConfig(vocab_size=29, num_attention_heads=2, **sizes, **no_dropout)
        return hf.BertForMaskedLM(config)
    if family == "vit":
        config = hf.ViTConfig(image_size=8, patch_size=4, num_attention_heads=2, **sizes)
        return hf.ViTForImageClassification(config)
    if family == "mixtral":
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
        return hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=29, **heads, **sizes))
    if family == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=29, num_attention_heads=2, **sizes))
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 20}
    sizes |= {
        "gpt_neox": {"rotary_pct": 1.0},
        "deepseek_v3": {
            "num_key_value_heads": 4,
            "q_lora_rank": 6,
            "kv_lora_rank": 6,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 4,
            "v_head_dim": 4,
        },
    }.get(family, {})
    return hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(family, vocab_size=29, **sizes)
    )


def resnet():
    import transformers as hf

    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 2]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(**({"r": 2, "target_modules": ["q_proj", "v_proj"]} | options))
    )


def images(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(7, 3, 8, 8, generator=generator), torch.randint(2, (7,), generator=generator)


def padded(step):
    """Of another length at each step, with a mask that every layer needs."""
    ids = tokens(step)[:, step % 3 :]
    mask = (torch.arange(ids.shape[1]) < torch.arange(3, 10)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def task_of(family):
    """The model's maker, its batches and its loss."""
    data = {"gpt": tokens, "vit": images}.get(family, padded)
    make = gpt if family == "gpt" else lambda: build(family)
    return make, data, classification if family in ("bert", "vit") else causal_lm


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_families_equal_one_process(some_layout, family):
    def body(config):
        Twins(config, lambda: build(family), adamw).train(3, tokens, own_loss)

    some_layout.run(body, units=None, micro_batches=2, clip_norm=0.5)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_equals_one_process(layout, checkpointing):
    def model():
        base = build("llama")
        if checkpointing:
            base.gradient_checkpointing_enable()
        return with_lora(base).train()

    def body(config):
        twins = Twins(config, model, sgd).train(3, lambda s: {"input_ids": tokens(s)}, causal_lm)
        assert any(p.abs().sum() > 0 for n, p in twins.plain.named_parameters() if "lora_B" in n)

    layout.run(body, units=None)


def test_rotary_frequencies_stay_fp32_and_generate_works(some_layout):
    def body(config):
        twins = Twins(config, lambda: build("llama"), adamw).train(2, tokens, causal_lm)
        assert torch.equal(
            twins.model.model.rotary_emb.inv_freq, twins.plain.model.rotary_emb.inv_freq
        )
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        assert twins.model.generate(tokens(0)[:1], **options).shape == (1, 12)
        twins.plain.load_state_dict(twins.engine.full_state_dict())
        with twins.engine.gathered():
            assert torch.equal(
                *(m.generate(tokens(0), **options) for m in (twins.model, twins.plain))
            )

    some_layout.run(body, precision="bf16", units=None)


@pytest.mark.parametrize("family", ["gpt2", "llama", "lora"])
def test_meta_models_get_their_own_initialisation(some_layout, family):
    def make():
        return with_lora(build("llama")) if family == "lora" else build(family)

    def body(config):
        plain = make()
        with torch.device("meta"):
            model = make()
        state = shoal.Engine(model, sgd(model), config).full_state_dict()
        for name, expected in plain.state_dict().items():
            assert float(state[name].std()) == pytest.approx(float(expected.std()), rel=0.4), name
        assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))

    some_layout.run(body, units=None)


def test_save_pretrained_writes_whole_weights(some_layout, tmp_path):
    def body(config):
        twins = Twins(config, lambda: build("gpt2")).train(1, tokens, causal_lm)
        twins.model.save_pretrained(tmp_path)
        twins.engine.full_state_dict()  # until rank 0 has written
        loaded = type(twins.plain).from_pretrained(tmp_path)
        assert_close(loaded.state_dict(), twins.plain.state_dict())

    some_layout.run(body, units=None)
