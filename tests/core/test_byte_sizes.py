"""Sizes as people type them."""

import pytest

from backendmap.core.byte_sizes import format_bytes, parse_bytes


@pytest.mark.parametrize("size", ["80GB", " 80 gb\n", "80G", "80.0 g", ".08TB", "8e10", 80e9])
def test_a_decimal_size_reads_alike_in_each_spelling(size):
    assert parse_bytes(size, "memory") == 80 * 10**9


@pytest.mark.parametrize("size", ["80GiB", "80 gi", "81920MiB", "80\u00a0GiB"])
def test_a_binary_size_counts_in_powers_of_1024(size):
    assert parse_bytes(size, "memory") == 80 << 30


@pytest.mark.parametrize(
    "size",
    ["", "GB", "-1GB", "0GB", "80,5GB", "8x80GB", "80 Gbit", True, None, float("nan"), 1e999],
)
def test_any_other_gets_an_error_with_examples(size):
    with pytest.raises(ValueError, match='memory as a number and a unit, such as "5GB"'):
        parse_bytes(size, "memory")


def test_a_size_prints_in_decimal_units_and_may_be_rounded_up():
    assert list(map(format_bytes, (0, 999, 1540, 80e9))) == ["0 B", "999 B", "1.5 kB", "80.0 GB"]
    assert format_bytes(1510, up=True) == "1.6 kB"
