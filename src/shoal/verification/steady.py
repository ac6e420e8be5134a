"""Turns off what may rightly differ between layouts: dropout, and a rank's own batch statistics."""

import re

from torch import nn

from shoal.config import Config

_RATE = re.compile(r"\w*(drop(out|_?path|_?prob|_?rate)|layerdrop|pdrop|stochastic_depth)\w*")
_DROPS = re.compile("Drop|StochasticDepth")


def make_steady(model: nn.Module, config: Config, data_size: int) -> list[str]:
    """Returns a note on each change."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and 0 < value < 1
        if _RATE.fullmatch(name) or (name == "p" and _DROPS.search(type(module).__name__))
    ]
    for module, name in rates:
        setattr(module, name, 0.0)
    notes = [f"Dropout is off in both runs ({len(rates)} rates are 0)."] * bool(rates)
    kind = nn.modules.batchnorm._BatchNorm
    norms = [each for each in model.modules() if isinstance(each, kind) and each.training]
    sees_all = config.sync_batch_norm or data_size == 1
    if norms and not (sees_all and config.micro_batches == 1):
        for norm in norms:
            norm.eval()
        notes.append(
            "Batch norm uses its running statistics in both runs: on this layout each part of a "
            "batch would have its own. With sync_batch_norm and one micro-batch it is checked too."
        )
    return notes
