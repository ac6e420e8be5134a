"""Between a whole tensor and the parts of it that the ranks of a tensor group hold."""

from itertools import accumulate

import torch
from torch import Tensor

from shoal.comm.transport import Transport
from shoal.geometry import Split


def take(whole: Tensor, split: Split) -> Tensor:
    """This rank's part, which may be a view."""
    runs = [whole.narrow(split.axis, run.start, len(run)) for run in split.runs(split.rank)]
    return runs[0] if len(runs) == 1 else torch.cat(runs, split.axis)


def join(part: Tensor, split: Split, group: Transport) -> Tensor:
    """Every rank of the group calls it."""
    shapes = [split.shape_of(part.shape, rank) for rank in range(split.ranks)]
    bounds = tuple(accumulate((torch.Size(shape).numel() for shape in shapes), initial=0))
    flat = group.scratch(bounds[-1], part.dtype)
    group.part(flat, bounds).view(part.shape).copy_(part)
    group.gather(flat, bounds)
    runs = [
        group.part(flat, bounds, rank).view(shape).chunk(split.segments, split.axis)
        for rank, shape in enumerate(shapes)
    ]
    return torch.cat([run for segment in zip(*runs, strict=True) for run in segment], split.axis)
