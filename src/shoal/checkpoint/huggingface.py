"""What Transformers and PEFT expect in a folder, and how their files name a model's tensors.

They are imported only for a model that is theirs.
"""

import copy
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import CheckpointError, listing
from shoal.structure import is_transformers, plain_name


def is_peft(model: Any) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def _unwrapped(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def folder_plan(model: nn.Module, names: dict[str, str]) -> dict[str, Any]:
    """The config files, and the name in the folder of each tensor that goes there.

    `names` gives, for each name in the state dict, the one that its tensor is saved under.
    """
    inner = _unwrapped(model)
    if is_peft(inner):
        return _adapter_plan(inner, names)
    if not is_transformers(inner):
        return {}
    config = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    configs = _as_saved(config, *filter(None, [getattr(inner, "generation_config", None)]))
    retied = {k for k, v in inner.all_tied_weights_keys.items() if names.get(k) == names.get(v)}
    return {"configs": configs, "names": {k: v for k, v in names.items() if k not in retied}}


def _adapter_plan(model: Any, names: dict[str, str]) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    whole_model = "Export to a .safetensors file, which holds the whole model."
    if len(model.peft_config) != 1 or model.active_peft_config.is_prompt_learning:
        return {"refusal": f"A folder holds one adapter of weights. {whole_model}"}
    stand_ins = {alias: torch.empty(0, device="meta") for alias in names}
    alias_of = {id(stand_in): alias for alias, stand_in in stand_ins.items()}
    picked = get_peft_model_state_dict(model, stand_ins, model.active_adapter, False, False)
    kept = {key: names.get(alias_of.get(id(value), "")) for key, value in picked.items()}
    trained = {
        names[plain_name(name)] for name, each in model.named_parameters() if each.requires_grad
    }
    if lost := sorted(trained - set(kept.values())) or [k for k, v in kept.items() if v is None]:
        return {"refusal": f"An adapter's folder would lose {listing(lost)}. {whole_model}"}
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    return {"configs": _as_saved(config), "names": kept}


def _as_saved(*configs: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        for config in configs:
            if hasattr(config, "do_sample"):  # its own save refuses settings that it finds odd
                config.to_json_file(Path(scratch, "generation_config.json"))
            else:
                config.save_pretrained(scratch)
        return {file.name: json.loads(file.read_bytes()) for file in Path(scratch).glob("*.json")}


def base_of(model: nn.Module) -> Any:
    """The Transformers model, under any adapter. None if there is none."""
    inner = _unwrapped(model)
    inner = inner.get_base_model() if is_peft(inner) else inner
    return inner if is_transformers(inner) else None


def base_name(model: nn.Module, name: str) -> str | None:
    """A tensor's name in the files of the model under an adapter. None for the adapter's own."""
    inner = _unwrapped(model)
    if not is_peft(inner):
        return name
    name = re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)
    is_adapter = any(f".{adapter}." in f"{name}." for adapter in inner.peft_config)
    return None if is_adapter else name.removeprefix("base_model.model.")


def check_adapter_is_independent(model: nn.Module) -> None:
    """DoRA, PiSSA and the like start from the base weights, which a load would change."""
    inner = _unwrapped(model)
    for config in inner.peft_config.values() if is_peft(inner) else ():
        start = getattr(config, "init_lora_weights", True)
        if getattr(config, "use_dora", False) or start not in (True, False, "gaussian"):
            raise CheckpointError(
                "This adapter is initialised from the base weights. Load those with "
                "from_pretrained before adding it."
            )


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors*"]))
    except Exception as error:
        raise CheckpointError(
            f"{name} is neither a path nor a model that the hub gives: {error}"
        ) from None


def translate(
    base: Any, stored: dict[str, Any], wanted: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Callable[[], Tensor]]]:
    """The stored tensors under the model's names, and makers for those that must be converted.

    Transformers renames tensors, and merges some, such as a layer's experts.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        dot_natural_key,
        rename_source_key,
    )

    rules = get_model_conversion_mapping(base)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings: Any = [rule for rule in rules if rule not in converters]
    ignored = [*(base._keys_to_ignore_on_load_unexpected or ()), "inv_freq$", "position_ids$"]
    renamed: dict[str, Any] = {}
    pending: dict[str, tuple[Any, list[tuple[str, str]]]] = {}  # by the first tensor that it makes
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, base.base_model_prefix, wanted
        )
        if key in wanted and name not in wanted:
            renamed[key] = stored[key]
        elif pattern is not None:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            pending.setdefault(name, (rule, []))[1].append((key, pattern))
        elif name in wanted or not any(re.search(each, key) for each in ignored):
            renamed[name] = stored[key]

    def convert(first: str) -> dict[str, Any]:
        rule = copy.deepcopy(pending[first][0])
        for key, pattern in pending[first][1]:
            rule.add_tensor(first, key, pattern, stored[key][...])
        return rule.convert(first, model=base, config=base.config)

    def maker(first: str, name: str) -> Callable[[], Tensor]:
        return lambda: next(iter(v)) if isinstance(v := convert(first)[name], list) else v

    makers: dict[str, Callable[[], Tensor]] = {}
    for first, (rule, _) in pending.items():
        several = len(rule.target_patterns) > 1
        makers |= {name: maker(first, name) for name in (convert(first) if several else [first])}
    return renamed, makers
