"""A DeepSpeed checkpoint under a manifest like Shoal's, whose pieces are views of its files."""

import math
import re
import secrets
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint import folder
from shoal.checkpoint.codec import dtype_name, encode
from shoal.checkpoint.deepspeed import partitions
from shoal.checkpoint.deepspeed.partitions import MASTER, Runs, Shapes, Trained
from shoal.checkpoint.deepspeed.pickles import read_pickle
from shoal.checkpoint.reader import Checkpoint
from shoal.checkpoint.snapshot import Snapshot, merge
from shoal.errors import CheckpointError, listing
from shoal.geometry import boxes
from shoal.structure import plain_name

_MODEL_FILES = "*mp_rank_00_model_states.pt"
_REFUSED = {
    "layer_*_states.pt": "a pipeline's, or has experts",
    "*mp_rank_0[1-9]_*": "split by tensor or pipeline parallelism",
    "offloaded_tensors": "from NVMe offload",
    "zero": "a universal checkpoint",
}
_NOT_THE_CLIENTS = re.compile(
    r"module|optimizer|buffer_names|param_shapes|shared_params|frozen_param_\w+|data_sampler|"
    r"random_ltd|sparse_tensor_module_names|[dm]p_world_size|\w*checkpoint_\w*(info|dim\w*)|ds_\w+"
)
_OPTIONS = {"lr", "initial_lr", "betas", "eps", "weight_decay", "momentum", "dampening"}
# The optimizers that keep each kind of state.
_SUITS = {
    "exp_avg_sq": ["Adam", "AdamW", "Lamb"],
    "exp_avg": ["Lion"],
    "sum": ["Adagrad"],
    "square_avg": ["RMSprop"],
}

Members = list[dict[str, bool]]  # for each group, its names in order, with whether each trains


def find(path: Path) -> Path | None:
    """The directory of a tag: `path` itself, or the one that its file `latest` names."""
    path = folder.latest_in(path) or path
    return path if any(path.glob(_MODEL_FILES)) else None


def _ties(model: dict[str, Any]) -> dict[str, str]:
    """For each other name of a tensor, its first. Stage 0 shows them only by their memory."""
    if model.get("shared_params") is not None:
        return model["shared_params"]
    firsts: dict[object, str] = {}
    tensors = {k: v for k, v in model["module"].items() if isinstance(v, Tensor) and v.numel()}
    owners = {k: firsts.setdefault((v.data_ptr(), v.shape), k) for k, v in tensors.items()}
    return {name: first for name, first in owners.items() if name != first}


def _cut(saved: list[dict[str, Any]], shapes: Shapes) -> Trained:
    if not shapes:
        return Trained([])
    if "fp32_flat_groups" in saved[0]:
        return partitions.dealt_parameters(saved, shapes)
    if {"fp32_groups_flat", "single_partition_of_fp32_groups"} & saved[0].keys():
        return partitions.joined_groups(saved, shapes)
    return partitions.whole_tensors(saved[0], shapes)


def _named(model: dict[str, Any], members: Members | None) -> Shapes:
    """Stage 0's groups, if `members`, or else all parameters in order, have their sizes."""
    saved, module = model["optimizer"] or {}, model["module"]
    groups = saved.get("optimizer_state_dict", saved).get("param_groups", ())
    flats = saved.get("fp32_groups_flat")
    sizes = [*map(len, flats or (group["params"] for group in groups))]
    keys = {plain_name(key): key for key in module}
    if members is None:
        others = {*model["buffer_names"], *_ties(model)}
        members = [{name: True for name, key in keys.items() if key not in others}]
    for with_frozen in (True, False):
        with suppress(KeyError):
            shapes: Shapes = [
                {
                    keys[name]: module[keys[name]].shape
                    for name in group
                    if group[name] or with_frozen
                }
                for group in members
            ]
            if sizes == [sum(map(math.prod, g.values())) if flats else len(g) for g in shapes]:
                return shapes
    return []


def _is_plausible(trained: Trained, module: dict[str, Tensor], is_a_guess: bool) -> bool:
    """Each master must round to its weight. Without masters, nothing confirms a guess."""
    for name, values in trained.values.items():
        weight = module[name].detach().reshape(-1)
        sizes = {sum(map(len, runs)) for runs in values.values() if isinstance(runs, list)}
        if sizes - {len(weight)} or (is_a_guess and MASTER not in values):
            return False
        if MASTER in values and not torch.equal(torch.cat(values[MASTER]).to(weight.dtype), weight):
            return False
    return True


class Imported(Checkpoint):
    def __init__(self, directory: Path, members: Members | None, weights_only: bool) -> None:
        """Stage 0 saves no names with its optimizer, so takes the live one's `members`."""
        self.directory = directory
        for pattern, kind in _REFUSED.items():
            if any(directory.glob(pattern)):
                raise CheckpointError(
                    f"{directory} is {kind}, which Shoal cannot read. Turn it into a state dict "
                    "with DeepSpeed, and load that into the model."
                )
        self._views: list[Tensor] = []
        self.manifest = {"tensors": {}, "imported_from": "DeepSpeed", "run": secrets.token_hex(8)}
        try:
            self._describe(members, weights_only)
        except (KeyError, IndexError, StopIteration, TypeError, ValueError) as error:
            raise self._damaged(f"it is not laid out as expected: {error!r}") from error

    def _describe(self, members: Members | None, weights_only: bool) -> None:
        models = [*map(read_pickle, self._by_rank(_MODEL_FILES))]
        model = models[0]
        ranks = [read_pickle(path) for path in self._by_rank("*mp_rank_00_optim_states.pt")]
        saved = [each["optimizer_state_dict"] for each in ranks] or [model["optimizer"] or {}]
        self._check_ranks(model, len(models), len(ranks))
        shapes: Shapes = model.get("param_shapes") or _named(model, members)
        trained = _cut(saved, shapes)
        if not ranks and not _is_plausible(trained, model["module"], is_a_guess=members is None):
            shapes, trained = [], Trained([])
        if not shapes and saved[0] and not weights_only:
            raise CheckpointError(
                f"{self.directory} is from stage 0, which does not name the parameters of its "
                "optimizer. Call engine.load() with the same groups, or take the weights only."
            )
        self._add_model(models, shapes, trained)
        schedules = [model["lr_scheduler"]] if model["lr_scheduler"] else []
        scale = getattr(saved[0].get("loss_scaler"), "state", saved[0]).get("cur_scale", 1)
        self.manifest |= {
            "optimizers": [self._optimizer(shapes, trained)] if shapes and not weights_only else [],
            "schedulers": encode(schedules, "scheduler", self._add_whole),
            "scheduler_classes": ["of DeepSpeed's run"] * len(schedules),
            "progress": {
                "steps": model["global_steps"],
                "skipped_in_a_row": 0,
                "weight_unit": 0.0,
                "loss_scale": {"value": float(scale), "good_steps": 0} if scale != 1 else None,
            },
            "data": [],
            "random": [],
            "extra": self._client_state(model),
            "extra_step": model["global_steps"],
        }

    def _by_rank(self, pattern: str) -> list[Path]:
        return sorted(self.directory.glob(pattern), key=lambda path: (len(path.name), path.name))

    def _check_ranks(self, model: dict[str, Any], models: int, optimizers: int) -> None:
        wanted = model["dp_world_size"]
        lacks_optimizers = (optimizers or model.get("param_shapes")) and optimizers != wanted
        if lacks_optimizers or (models != wanted and not any(self.directory.glob("mp_rank_*"))):
            raise self._damaged(f"{wanted} ranks saved it, and some of their files are missing")

    def _add_model(self, models: list[dict[str, Any]], shapes: Shapes, trained: Trained) -> None:
        model, owners = models[0], _ties(models[0])
        sharded = model.get("frozen_param_shapes") or {}
        sharded = sharded | {name: shape for group in shapes for name, shape in group.items()}
        listed: dict[str, Any] = {"parameters": {}, "buffers": {}}
        for key, value in model["module"].items():
            if key in owners or not isinstance(value, Tensor):
                continue
            runs = trained.values[key].get(MASTER) if key in trained.values else None
            if runs is None and key in (model.get("frozen_param_fragments") or ()):
                runs = [each["frozen_param_fragments"][key].detach().reshape(-1) for each in models]
            shape = sharded.get(key, value.shape)
            self._add(f"model/{plain_name(key)}", shape, runs or [value.detach().reshape(-1)])
            aliases = [plain_name(alias) for alias, owner in owners.items() if owner == key]
            table = listed["buffers" if key in model["buffer_names"] else "parameters"]
            table[plain_name(key)] = aliases
        extra_state = {
            plain_name(key).removesuffix("_extra_state"): value
            for key, value in model["module"].items()
            if key.endswith("_extra_state")
        }
        listed["extra_state"] = encode(extra_state, "extra_state", self._add_whole)
        # It does not say whether frozen weights were excluded.
        self.manifest["model"] = listed | {"folder": {}, "left_out": None}

    def _optimizer(self, shapes: Shapes, trained: Trained) -> dict[str, Any]:
        states: dict[str, Any] = {}
        groups = []
        for options, group in zip(trained.options, shapes, strict=True):
            for key, shape in group.items():
                values = {k: v for k, v in trained.values[key].items() if k != MASTER}
                values |= {"step": options["step"]} if values and "step" in options else {}
                path = f"optimizer/0/{plain_name(key)}"
                states[plain_name(key)] = {
                    kind: self._state_entry(f"{path}/{kind}", shape, value)
                    for kind, value in values.items()
                }
            kept = encode({k: options[k] for k in _OPTIONS & options.keys()}, "", self._add_whole)
            groups += [{"options": kept, "parameters": [*map(plain_name, group)]}] * bool(group)
        kinds = {kind for state in states.values() for kind in state}
        suits = next((_SUITS[kind] for kind in _SUITS if kind in kinds), ["SGD"])
        suits = suits if kinds else [*suits, *(name for each in _SUITS.values() for name in each)]
        entry = {"class": suits[0], "suits": suits, "attributes": {}}
        return entry | {"groups": groups, "state": states}

    def _state_entry(self, name: str, shape: Sequence[int], value: Any) -> Any:
        if not isinstance(value, list):
            count = None if value is None else torch.tensor(float(value))
            return encode(count, name, self._add_whole)
        self._add(name, shape, value)
        return {"$": "tensor", "value": name}

    def _client_state(self, model: dict[str, Any]) -> Any:
        kept, lost = {}, []
        for key in (key for key in model if not _NOT_THE_CLIENTS.fullmatch(str(key))):
            try:
                encode(model[key], "", lambda *_: None)
                kept[key] = model[key]
            except CheckpointError:
                lost.append(key)
        if lost:
            warnings.warn(
                f"{self.directory} holds pickled objects, which are left out: {listing(lost)}.",
                stacklevel=2,
            )
        return encode(kept, "extra", self._add_whole)

    def _add_whole(self, name: str, tensor: Tensor) -> None:
        self._add(name, tensor.shape, [tensor.detach().reshape(-1)])

    def _add(self, name: str, shape: Sequence[int], runs: Runs) -> None:
        pieces, start = [], 0
        for run in partitions.stretch(runs, 0, math.prod(shape)):
            for corner, sides in boxes(shape, start, start := start + len(run)):
                pieces.append(
                    {"file": "", "key": len(self._views), "start": corner, "shape": sides}
                )
                self._views.append(run[: math.prod(sides)].detach().view(sides))
                run = run[math.prod(sides) :]
        if start != math.prod(shape):
            raise self._damaged(f"parts of {name} are missing")
        entry = {"dtype": dtype_name(runs[0].dtype), "shape": list(shape), "pieces": pieces}
        self.manifest["tensors"][name] = entry

    def _values(self, name: str, piece: dict[str, Any]) -> Tensor:
        return self._views[piece["key"]]

    def _damaged(self, cause: str, file: str = "") -> CheckpointError:
        return CheckpointError(f"Cannot read DeepSpeed's checkpoint {self.directory}: {cause}.")


def convert_checkpoint(source: Path, root: Path, weights_only: bool) -> Path:
    """One piece at a time, so no tensor is ever whole."""
    if (directory := find(source)) is None:
        raise CheckpointError(f"There is no DeepSpeed checkpoint in {source}.")
    imported = Imported(directory, None, weights_only)
    try:
        snapshot = Snapshot(folder.begin(root, imported.manifest["progress"]["steps"]), rank=0)
        snapshot.fragment = imported.manifest | {"tensors": {}}
        for name, entry in imported.manifest["tensors"].items():
            pieces = [(each["start"], imported._values(name, each)) for each in entry["pieces"]]
            snapshot.add(name, imported.form(name), pieces)
        snapshot.write()
        folder.publish(snapshot.directory, merge([snapshot.fragment]))
    except OSError as error:
        raise CheckpointError(f"Cannot save in {root}: {error}") from None
    return snapshot.directory
