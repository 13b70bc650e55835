from itertools import product
from math import prod

from hypothesis import given
from hypothesis import strategies as st

from backendmap.layout.boxes import contiguous_ranges, flat_range_boxes


@given(st.lists(st.integers(0, 5), max_size=4), st.data())
def test_the_boxes_of_a_flat_range_hold_its_elements_in_order(shape, data):
    start = data.draw(st.integers(0, prod(shape)))
    stop = data.draw(st.integers(start, prod(shape)))
    boxes = flat_range_boxes(shape, start, stop)
    cells = [c for box in boxes for c in product(*(range(s.start, s.stop) for s in box.index))]
    assert cells == list(product(*map(range, shape)))[start:stop]
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_consecutive_indices_are_grouped_into_ranges():
    assert contiguous_ranges([0, 1, 4, 6, 7]) == [(0, 0, 2), (2, 4, 1), (3, 6, 2)]
    assert contiguous_ranges([]) == []
