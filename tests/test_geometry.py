from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shoal.geometry import boxes, even_bounds, overlap, sliced_layout, whole_layout, within

sizes = st.lists(st.integers(0, 500), min_size=1, max_size=12)
ranks = st.integers(1, 9)


@given(st.integers(0, 1000), ranks)
def test_even_bounds_cover_the_total_within_one(total, parts):
    lengths = [stop - start for start, stop in pairwise(even_bounds(total, parts))]
    assert len(lengths) == parts and sum(lengths) == total and max(lengths) - min(lengths) <= 1


@given(sizes, ranks, st.booleans())
def test_every_element_has_its_own_place_and_one_owner(sizes, ranks, whole):
    layout = whole_layout(sizes, [0] * ranks) if whole else sliced_layout(sizes, ranks)
    spans = list(zip(layout.offsets, sizes, strict=True))
    places = [place for offset, size in spans for place in range(offset, offset + size)]
    assert len(set(places)) == len(places) and all(place < layout.bounds[-1] for place in places)
    for offset, size in spans:
        shares = [stop - start for start, stop in pairwise(within(layout.bounds, offset, size))]
        assert sum(shares) == size and (not whole or max(shares) == size)
    assert whole or len({stop - start for start, stop in pairwise(layout.bounds)}) == 1


@given(st.lists(sizes, min_size=1, max_size=6), ranks)
def test_whole_tensors_are_balanced_across_units(units, ranks):
    loads = [0] * ranks
    for unit in units:
        whole_layout(unit, loads)
    assert max(loads) - min(loads) <= max(map(max, units))


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_fill_a_run_of_elements_in_order_and_overlap_exactly(shape, data):
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    runs = [sorted(data.draw(st.tuples(*[st.integers(0, places.size)] * 2))) for _ in range(2)]
    first, second = (list(boxes(shape, *run)) for run in runs)

    def held(corner, sides):
        return places[tuple(slice(at, at + side) for at, side in zip(corner, sides, strict=True))]

    assert [place for box in first for place in held(*box).flat] == list(range(*runs[0]))
    assert len(first) <= max(2 * len(shape) - 1, 1)
    common = []
    for ours in first:
        for theirs in second:
            if index := overlap(*ours, *theirs):
                assert np.array_equal(held(*ours)[index[0]], held(*theirs)[index[1]])
                common += held(*ours)[index[0]].flat
    assert sorted(common) == sorted(set(range(*runs[0])) & set(range(*runs[1])))
