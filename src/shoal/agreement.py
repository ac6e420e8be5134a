"""The check, before step 1, that every rank has built the same thing."""

import dataclasses
import hashlib
from collections.abc import Sequence
from itertools import zip_longest

from torch import nn, optim

from shoal.comm.roll import Roll, agreed
from shoal.config import Config
from shoal.errors import MismatchError, by_rank
from shoal.structure import Record, group_settings


def check_ranks_agree(
    roll: Roll,
    config: Config,
    model: nn.Module,
    records: list[Record],
    optimizers: Sequence[optim.Optimizer],
) -> None:
    facts = [
        f"Config({each.name}={getattr(config, each.name)!r})"
        for each in dataclasses.fields(config)
        if each.name != "offload_dir"  # each rank may have its own disk
    ]
    facts.append(f"offload_dir {'unset' if config.offload_dir is None else 'set'}")
    for record in records:
        frozen = "" if record.parameter.requires_grad else ", frozen"
        form = f"{tuple(record.shape)}, strides {record.stride}, {record.dtype}{frozen}"
        facts.append(f"{' = '.join(record.names)} of shape {form}")
    for name, buffer in model.named_buffers():
        facts.append(f"buffer {name} of shape {tuple(buffer.shape)}, {buffer.dtype}")
    names = {id(record.parameter): record.name for record in records}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            facts.append(f"a group of {type(optimizer).__name__} with {group_settings(group)}")
            # Sorted, since a group made from a set comes in a different order on each rank.
            facts += sorted(f"{names[id(each)]} in that group" for each in group["params"])

    if len(set(roll.share(hashlib.sha256(repr(facts).encode()).digest()))) > 1:
        rows = zip_longest(*roll.share_json(facts), fillvalue="nothing more")
        differing = next(row for row in rows if len(set(row)) > 1)
        raise agreed(MismatchError(f"The ranks built different engines ({by_rank(differing)})."))
