"""Wraps the model's blocks, to keep less of what they save for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shoal.activations.offload import Offload
from shoal.activations.recompute import Rerun, Setting
from shoal.comm import lane, parts
from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.geometry import Split
from shoal.hooks import Handle, pack_plain, unpack_plain, wrap_forward

Unpack = Callable[[], Tensor]


class Activations:
    """`is_apart` says whether the ranks of a tensor group have different activations just now."""

    def __init__(
        self,
        blocks: list[nn.Module],
        mesh: Mesh,
        config: Config,
        setting: Setting,
        is_apart: Callable[[], bool],
    ) -> None:
        self._blocks, self._mesh, self._config = blocks, mesh, config
        self._setting, self._is_apart = setting, is_apart
        copier = lane.lane_for(mesh.device) if config.offload_activations else lane.Lane()
        # On the CPU they are on the host already.
        self._offload = Offload(copier, mesh.device) if copier.overlaps else None

    def install(self) -> list[Handle]:
        every = 1 if self._config.recompute == "selective" else int(self._config.recompute)
        again = set(self._blocks[::every]) if every else set()
        return [
            wrap_forward(block, partial(self._call, block, block in again))
            for block in self._blocks
            if block in again or self._offload
        ]

    def _call(
        self,
        block: nn.Module,
        again: bool,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return forward(*args, **kwargs)
        config, mesh = self._config, self._mesh
        if again:
            selective = config.recompute == "selective"
            forward = Rerun(block, forward, self._setting, mesh.device, selective)
        pack = self._keep if self._offload is None else self._keeper_on_host(self._offload)
        if again and config.partition_activations and mesh.tensor.size > 1 and not self._is_apart():
            pack = partial(self._keep_part, pack)
        # A checkpoint around this block has hooks of its own, and keeps nothing.
        if pack == self._keep or torch._C._autograd._top_saved_tensors_default_hooks(False):
            return forward(*args, **kwargs)
        with saved_tensors_hooks(pack, lambda unpack: unpack()):
            return forward(*args, **kwargs)

    def _keep(self, tensor: Tensor) -> Unpack:
        return partial(unpack_plain, pack_plain(tensor))

    def _keeper_on_host(self, offload: Offload) -> Callable[[Tensor], Unpack]:
        shelf = offload.new_shelf()

        def pack(tensor: Tensor) -> Unpack:
            return offload.put(shelf, tensor) if offload.takes(tensor) else self._keep(tensor)

        return pack

    def _keep_part(self, keep: Callable[[Tensor], Unpack], tensor: Tensor) -> Unpack:
        group = self._mesh.tensor
        if tensor.numel() < group.size:
            return keep(tensor)
        split, shape = Split(0, tensor.numel(), group.size, group.rank), tensor.shape
        part = keep(parts.take(tensor.detach().reshape(-1), split).clone())
        stride = torch.empty_like(tensor, device="meta").stride()

        def unpack() -> Tensor:
            whole = parts.join(part(), split, group).view(shape)
            return (
                whole
                if whole.stride() == stride
                else whole.new_empty_strided(shape, stride).copy_(whole)
            )

        return unpack
