"""Downsampled buckets have the exact statistics of their rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wincore_nb.record import DownsampledSeries, TableSchema

TABLE = TableSchema("metrics", "m", ("row", "value"))
VALUES = st.floats(-1e6, 1e6) | st.sampled_from([np.nan, np.inf, -np.inf])


@given(
    st.lists(st.lists(VALUES, min_size=1, max_size=40), min_size=1, max_size=12),
    st.integers(1, 16),
    st.integers(1, 9),
)
def test_buckets_are_exact_for_any_chunking(chunks, capacity, max_count):
    series, values = DownsampledSeries(TABLE, capacity), np.empty(0)
    for chunk in chunks:
        series.append(np.column_stack([np.arange(len(chunk)) + len(values), chunk]))
        values = np.append(values, chunk)
    series.reduce_capacity(max(1, capacity // 2))

    buckets = series.get_buckets(max_count)
    assert len(buckets) <= min(max_count, capacity) and buckets.count("row").sum() == len(values)
    for i, (first, last) in enumerate(zip(buckets.min("row"), buckets.max("row"), strict=True)):
        part = values[int(first) : int(last) + 1]
        finite = part[np.isfinite(part)]
        assert buckets.count("value")[i] == len(finite)
        if len(finite):
            assert (buckets.min("value")[i], buckets.max("value")[i]) == (finite.min(), finite.max())
            np.testing.assert_allclose(buckets.mean("value")[i], finite.mean(), atol=1e-6)
    assert series.get_recent_bucket(3).max("row")[0] == series.get_last("row") == len(values) - 1
    assert series.count_values("value") == np.isfinite(values).sum()
    assert series.sum_values("value") == pytest.approx(values[np.isfinite(values)].sum(), abs=1e-4)


@pytest.mark.parametrize("row_count", [1000, 30_000, 70_000])
def test_long_chunks_give_exact_buckets_for_dense_sparse_and_empty_columns(row_count):
    generator = np.random.default_rng(row_count)
    values = generator.normal(size=(2 * row_count, 5))
    values[generator.random(len(values)) < 0.98, 1] = np.nan
    values[:, 2], values[:row_count, 3], values[7, 4] = np.nan, np.nan, np.inf
    series = DownsampledSeries(TableSchema("steps", "s", tuple("abcde")), 64)
    for chunk in np.split(values, 2):
        series.append(chunk)

    buckets = series.get_buckets(64)
    parts = np.split(values, np.cumsum(buckets.count("a")[:-1]).astype(int))
    for statistic in ("min", "max", "mean", "count"):
        expected = np.ma.array([getattr(np.ma.masked_invalid(part), statistic)(axis=0) for part in parts])
        np.testing.assert_allclose(
            getattr(buckets, statistic)(slice(None)).T, np.ma.filled(1.0 * expected, np.nan)
        )
