"""What Shoal knows of each optimizer class, and which optimizers it refuses."""

from collections.abc import Sequence

import torch
from torch import Tensor, optim
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from shoal.errors import ConfigError
from shoal.structure import Record

# Exactly these classes may step on slices. A subclass, like any other class, may look at shapes.
_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_REFUSED = {
    optim.LBFGS: "runs the model itself, many times a step",
    optim.SparseAdam: "needs sparse gradients, and Shoal's are dense; use Adam",
}


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def owners_of(
    optimizers: Sequence[optim.Optimizer], records: list[Record]
) -> dict[Record, optim.Optimizer]:
    """The optimizer of each parameter that has one. Refuses what cannot be bound."""
    by_id = {id(record.parameter): record for record in records}
    owners: dict[Record, optim.Optimizer] = {}
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if not isinstance(optimizer, optim.Optimizer):
            raise ConfigError(f"Expected a torch.optim.Optimizer instance, not a {name}.")
        if type(optimizer) in _REFUSED:
            raise ConfigError(f"{name} is not supported: it {_REFUSED[type(optimizer)]}.")
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if (record := by_id.get(id(parameter))) is None:
                raise stranger(optimizer, parameter)
            if record in owners:
                raise ConfigError(f"`{record.name}` is in more than one optimizer or group.")
            owners[record] = optimizer
    return owners


def stranger(optimizer: optim.Optimizer, parameter: Tensor) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} holds a tensor of shape {tuple(parameter.shape)} that is not "
        "a parameter of the model. Make every trained tensor a parameter of the model, and build "
        "a new optimizer from the model as it is now."
    )


def check_holds_no_parameters(optimizer: optim.Optimizer, records: list[Record]) -> None:
    parameters = {id(record.parameter) for record in records}
    others = [value for value in vars(optimizer).values() if value is not optimizer.param_groups]
    if any(id(leaf) in parameters for leaf in tree_leaves(others)):
        raise ConfigError(
            f"{type(optimizer).__name__} keeps parameters outside its param_groups, so it would "
            "update tensors that hold no master."
        )


def initial_state(optimizer: optim.Optimizer, key: str, meta: Tensor) -> Tensor:
    if type(optimizer) is not optim.Adagrad:
        raise ConfigError(f"{type(optimizer).__name__} built its `{key}` on the meta device.")
    value = optimizer.defaults["initial_accumulator_value"] if key == "sum" else 0.0
    return torch.full_like(meta, value, device="cpu")


def prefer_fused(optimizer: optim.Optimizer) -> None:
    """One pass over memory instead of about ten, unless the user chose an implementation."""
    if type(optimizer) in (optim.Adam, optim.AdamW):
        for options in (optimizer.defaults, *optimizer.param_groups):
            if (
                options["fused"] is None
                and not options["foreach"]
                and not options["differentiable"]
            ):
                options["fused"] = options["foreach"] is None


def divides_in_kernel(optimizer: optim.Optimizer) -> bool:
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return type(optimizer) in (optim.Adam, optim.AdamW) and fused


def check_schedulers(schedulers: list[LRScheduler], optimizers: list[optim.Optimizer]) -> None:
    for scheduler in schedulers:
        name = type(scheduler).__name__
        if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step"):
            raise ConfigError(
                f"The engine cannot step a {name}; leave it out and step it yourself."
            )
        if getattr(scheduler, "optimizer", None) not in (None, *optimizers):
            raise ConfigError(f"{name} belongs to an optimizer that the engine was not given.")
