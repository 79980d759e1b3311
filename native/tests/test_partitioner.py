"""The partitioner, from 1 to 128 threads."""

import itertools
import math

import pytest

from opweld_native import _native

THREAD_COUNTS = range(1, 129)
PRIMES = [1, 2, 7, 13, 49, 97, 197, 1009]


def compute_makespan(thread_count, batch_count, row_count, column_count, tile_counts):
    """Simulates list scheduling of the tiles, in items."""

    def list_tile_sizes(size, tile_count):
        return [size * (index + 1) // tile_count - size * index // tile_count for index in range(tile_count)]

    sizes = itertools.product(*map(list_tile_sizes, (row_count, column_count), tile_counts, strict=True))
    clocks = [0] * thread_count
    for cost in [rows * columns for rows, columns in sizes] * batch_count:
        clocks[clocks.index(min(clocks))] += cost
    return max(clocks)


def test_thread_count_grows_with_work():
    works = [0, 1000, 16383, *(2**exponent for exponent in range(14, 63)), 2**63 - 1]
    for max_thread_count in THREAD_COUNTS:
        counts = [_native.choose_thread_count(work, max_thread_count) for work in works]
        assert counts == sorted(counts)
        assert counts[:3] == [1, 1, 1]
        assert counts[-1] == max_thread_count
    assert 1 < _native.choose_thread_count(100_000, 128) < 64


@pytest.mark.parametrize(
    ("batch_count", "row_count", "column_count"), [(1, 1009, 1), (1, 49, 97), (6, 197, 7), (3, 13, 49), (1, 1, 1009)]
)
def test_tiles_balance_every_thread_count(batch_count, row_count, column_count):
    for thread_count in THREAD_COUNTS:
        tile_counts = _native.choose_partition(thread_count, batch_count, (row_count, 0, 1), (column_count, 0, 1))
        optimum = math.ceil(batch_count * row_count * column_count / thread_count)
        makespan = compute_makespan(thread_count, batch_count, row_count, column_count, tile_counts)
        assert makespan <= 1.35 * optimum + 1, thread_count


def test_tile_counts_respect_the_axes():
    for thread_count, size, min_tile_count in itertools.product(THREAD_COUNTS, [0, *PRIMES], [1, 5, 300]):
        row_tiles, column_tiles = _native.choose_partition(thread_count, 3, (size, 2, min_tile_count), (7, 1, 2))
        assert max(min(min_tile_count, size), 1) <= row_tiles <= max(size, 1)
        assert 2 <= column_tiles <= 7


def test_one_thread_gets_the_fewest_tiles():
    assert _native.choose_partition(1, 1, (1009, 0, 3), (97, 0, 1)) == (3, 1)


def test_the_axis_with_less_overhead_is_split():
    assert _native.choose_partition(16, 1, (97, 100, 1), (97, 0, 1))[0] == 1
    assert _native.choose_partition(16, 1, (97, 0, 1), (97, 100, 1))[1] == 1
