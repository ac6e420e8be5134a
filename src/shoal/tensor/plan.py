"""Which modules are split, and how: from the model's own plan, Shoal's tables, and the user."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from shoal.config import Config
from shoal.errors import ConfigError, listing

# All but the last are Transformers' names.
STYLES = {
    *("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input"),
    *("embedding_rowwise", "embedding_colwise", "packed_colwise", "packed_rowwise"),
    *("replicated_with_grad_allreduce", "replicate", "moe_tp_experts", "mla_kv_a_proj", "divide"),
}
_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
    "local_params": "replicate",
    "sequence_parallel": "replicate",
}
_PROJECTIONS = dict.fromkeys(("query", "key", "value"), "colwise")
# By the class of the module that the names start from.
_TABLES = {
    "GPT2Model": {"wte": "embedding_rowwise"},
    "GPT2Attention": {"c_attn": "packed_colwise:3", "c_proj": "rowwise", "split_size": "divide"},
    "GPT2MLP": {"c_fc": "colwise", "c_proj": "rowwise"},
    "BertEmbeddings": {"word_embeddings": "embedding_rowwise"},
    "BertSelfAttention": _PROJECTIONS,
    "BertCrossAttention": _PROJECTIONS,
    "BertSelfOutput": {"dense": "rowwise"},
    "BertIntermediate": {"dense": "colwise"},
    "BertOutput": {"dense": "rowwise"},
    "ViTAttention": {f"{each}_proj": "colwise" for each in "qkv"} | {"o_proj": "rowwise"},
    "ViTMLP": {"fc1": "colwise", "fc2": "rowwise"},
}
_LIKE_BERT = re.compile("^(Roberta|XLMRoberta|Camembert|Electra)")
_HEAD_NORMS = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")  # some models' plans forget them
_GPT2_CROSS_ATTENTION = {"c_attn": "packed_colwise:2", "q_attn": "colwise"}
HEAD_COUNTS = (
    *("heads", "n_head", "n_heads", "nhead", "num_heads", "num_attention_heads"),
    *("n_kv_head", "n_kv_heads", "num_kv_heads", "num_key_value_heads"),
)


class Style(NamedTuple):
    kind: str
    segments: int = 1  # the projections that are fused into one weight

    @property
    def leaves_parts(self) -> bool:
        return self.kind in ("colwise", "packed_colwise")


def plan_for(model: nn.Module, config: Config) -> dict[str, Style]:
    """By the name of a module, a parameter or a number that is to be divided."""
    names = [name for name in _member_names(model) if name]
    texts = dict(_known(model, set(names)))
    for name in (each for each in names if each.endswith(_HEAD_NORMS)):
        if texts.get(f"{name.rpartition('.')[0]}.q_proj") == "colwise":
            texts.setdefault(name, "replicated_with_grad_allreduce")
    for pattern, text in dict(config.tensor_plan or ()).items():
        _parse(pattern, text)
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            raise ConfigError(f"Config(tensor_plan=...): {pattern!r} matches nothing in the model.")
        for name in matches:
            if _parse(name, text).leaves_parts and name not in texts:
                texts = dict.fromkeys(_head_counts(model, name), "divide") | texts
            inner = (each for each in texts if each.startswith(f"{name}.") and text == "replicate")
            texts |= dict.fromkeys([name, *inner], text)
    plan = {name: _parse(name, text) for name, text in texts.items()}
    if not any("wise" in style.kind for style in plan.values()):
        raise ConfigError(
            f"Config(tensor={config.tensor}): {type(model).__name__} has no plan of its own. Give "
            "one, as in Config(tensor_plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'})."
        )
    return dict(_tied_to(model, plan)) | plan


def member(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that has it, and its name there."""
    parent, _, last = name.rpartition(".")
    return model.get_submodule(parent), last


def _parse(name: str, text: str) -> Style:
    kind, _, count = text.partition(":")
    kind, packed = _SYNONYMS.get(kind, kind), kind.startswith("packed_")
    if kind not in STYLES or (count and not (packed and re.fullmatch("[1-9][0-9]*", count))):
        raise ConfigError(
            f"The tensor plan gives `{name}` the style {text!r}, which is not known. Choose one in "
            f"Config(tensor_plan=...), from {listing(sorted(STYLES), len(STYLES))}."
        )
    return Style(kind, int(count or 2) if packed else 1)


def _member_names(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        numbers = [name for name, value in vars(module).items() if type(value) is int]
        parameters = [name for name, value in module._parameters.items() if value is not None]
        yield from (f"{prefix}.{name}".strip(".") for name in ("", *parameters, *numbers))


def _known(model: nn.Module, names: set[str]) -> Iterator[tuple[str, str]]:
    for prefix, module in model.named_modules():
        start = f"{prefix}." * bool(prefix)
        table: Mapping[str, str] = _TABLES.get(_LIKE_BERT.sub("Bert", type(module).__name__), {})
        if table and vars(module).get("is_cross_attention") and "c_attn" in table:
            table = {**table, **_GPT2_CROSS_ATTENTION}
        if {start + name for name in table} <= names:
            yield from ((start + name, style) for name, style in table.items())
        if own := vars(module).get("_tp_plan"):
            for name in sorted(name for name in names if name.startswith(start)):
                general = re.sub(r"(?<![^.])\d+(?![^.])", "*", inner := name.removeprefix(start))
                if style := own.get(inner) or own.get(general):
                    yield name, style


def _head_counts(model: nn.Module, name: str) -> Iterator[str]:
    """Hand-written attention reshapes by these. Transformers' plans need no such help."""
    parent, last = member(model, name)
    found = (each for each in HEAD_COUNTS if type(vars(parent).get(each)) is int)
    return (name.removesuffix(last) + each for each in found)


def _tied_to(model: nn.Module, plan: dict[str, Style]) -> Iterator[tuple[str, Style]]:
    """A vocabulary that is split at one end of the model is split at the other too."""
    by_rows = {
        id(getattr(getattr(*member(model, name)), "weight", None))
        for name, style in plan.items()
        if style.kind in ("embedding_rowwise", "colwise_gather_output")
    }
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.Linear) and id(module.weight) in by_rows:
            looks_up = isinstance(module, nn.Embedding)
            if not name.endswith(".base_layer"):
                yield name, Style("embedding_rowwise" if looks_up else "colwise_gather_output")
