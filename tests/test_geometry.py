from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from shoal.geometry import even_bounds, sliced_layout, whole_layout, within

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
