"""Where tensors lie in a flat buffer, and which rank owns which part of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

ALIGNMENT = 32  # elements: a cache line at 16 bits

# Rank r owns the elements from bounds[r] up to bounds[r + 1].
Bounds = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    offsets: tuple[int, ...]
    bounds: Bounds


@dataclass(frozen=True)
class Split:
    """An axis of `length`, dealt to the ranks of a tensor group, as one of them sees it."""

    axis: int
    length: int
    ranks: int
    rank: int
    segments: int = 1  # equal stretches of the axis, each of which is dealt by itself

    @property
    def bounds(self) -> Bounds:
        return even_bounds(self.length // self.segments, self.ranks)

    def runs(self, rank: int) -> list[range]:
        start, stop = self.bounds[rank : rank + 2]
        starts = range(0, self.length, self.length // self.segments)
        return [range(at + start, at + stop) for at in starts]

    def shape_of(self, shape: Sequence[int], rank: int) -> list[int]:
        """A rank's part of a tensor whose other axes are those of `shape`."""
        sides = list(shape)
        sides[self.axis] = sum(map(len, self.runs(rank)))
        return sides

    def placed(self, start: int, length: int) -> Iterator[tuple[int, int, int]]:
        """For a stretch of this rank's part: each piece's offset in it, true start and length."""
        for number, run in enumerate(self.runs(self.rank)):
            low = max(start, number * len(run))
            high = min(start + length, (number + 1) * len(run))
            if low < high:
                yield low - start, run[low - number * len(run)], high - low


def even_bounds(total: int, parts: int) -> Bounds:
    """Parts that differ by at most one element, the longer ones first."""
    size, longer = divmod(total, parts)
    return tuple(part * size + min(part, longer) for part in range(parts + 1))


def single_owner(total: int, parts: int, owner: int) -> Bounds:
    return (0,) * (owner + 1) + (total,) * (parts - owner)


def within(bounds: Bounds, start: int, length: int) -> Bounds:
    """The same ownership, seen from a window of the buffer."""
    return tuple(min(max(bound - start, 0), length) for bound in bounds)


def sliced_layout(sizes: Sequence[int], ranks: int) -> Layout:
    """Equal shards, which may cut through tensors."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += round_up(size, ALIGNMENT)
    return Layout(tuple(offsets), even_bounds(round_up(end, ALIGNMENT * ranks), ranks))


def whole_layout(sizes: Sequence[int], loads: list[int]) -> Layout:
    """Shards of whole tensors. `loads` carries each rank's total from buffer to buffer."""
    owned: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owner = loads.index(min(loads))
        owned[owner].append(index)
        loads[owner] += sizes[index]
    offsets, bounds, end = [0] * len(sizes), [0], 0
    for indices in owned:
        for index in indices:
            offsets[index] = end
            end += round_up(sizes[index], ALIGNMENT)
        bounds.append(end)
    return Layout(tuple(offsets), tuple(bounds))


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The corners and shapes of the boxes that a run of a row-major tensor's elements fills."""
    if not shape and start < stop:
        yield [], []
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, offset = divmod(start, row)
        if offset == 0 and (rows := (stop - start) // row):
            yield [index] + [0] * len(shape[1:]), [rows, *shape[1:]]
            start += rows * row
        else:
            end = min(stop - index * row, row)
            for corner, sides in boxes(shape[1:], offset, end):
                yield [index, *corner], [1, *sides]
            start = index * row + end


def overlap(
    corner: Sequence[int], shape: Sequence[int], other: Sequence[int], other_shape: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Where two boxes meet, as an index into each."""
    first, second = [], []
    for a, a_length, b, b_length in zip(corner, shape, other, other_shape, strict=True):
        low, high = max(a, b), min(a + a_length, b + b_length)
        if low >= high:
            return None
        first.append(slice(low - a, high - a))
        second.append(slice(low - b, high - b))
    return tuple(first), tuple(second)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
