"""Encodes the detail of zoomed charts as tiles, which static/zoom.js decodes.

A tile holds consecutive rows, or buckets of rows, of one table. The kernel sends tiles for the visible range,
and an HTML report embeds tiles for the whole run.
"""

from __future__ import annotations

from base64 import b64encode
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import deflate
import numpy as np

from wincore_nb.record import Buckets
from wincore_nb.record.schema import PHASE_COLUMNS, Array
from wincore_nb.record.step_index import CHARTED_COLUMNS, StepIndex, TableId
from wincore_nb.views.assets import load_macros
from wincore_nb.views.dashboard import Dashboard

_RANGE_BUCKETS = 512
_SUMMARY_BUCKETS = 2**15
_TILE_ROWS = 8192
# These bound the size of a report. A longer table loses its per-step phases, and then its per-step rows.
_MAX_ROWS_WITH_PHASES = 10**6
_MAX_EMBEDDED_ROWS = 20 * 10**6
# The mantissa bits that are kept: nearly five significant digits, and three for durations.
_VALUE_BITS, _DURATION_BITS = 15, 9


class ZoomTile(NamedTuple):
    """A JSON header, and the zlib-compressed byte planes of a float32 matrix.

    The matrix's first row is the steps, relative to `header["first"]`. It is followed by one row for each
    column, or by three (minimum, maximum, mean) if `header["isSummary"]`.
    """

    header: dict[str, Any]
    data: bytes


def _round_mantissa(values: Array, bit_counts: np.ndarray) -> np.ndarray:
    """Convert `values` to float32 with `bit_counts` mantissa bits, which compresses far better."""
    dropped_bits = 23 - bit_counts
    bits = np.where(np.isfinite(values), values.clip(-3e38, 3e38), np.nan).astype("<f4").view("<u4")
    rounded: np.ndarray = (bits + (1 << dropped_bits - 1)) >> dropped_bits << dropped_bits
    return rounded.view("<f4")


def _encode_tile(table_id: TableId, steps: Array, values: Array, omitted: Collection[str] = ()) -> ZoomTile:
    """Encode `values`, whose axes are the `CHARTED_COLUMNS`, one or three statistics, and `steps`."""
    names = CHARTED_COLUMNS[table_id[0]]
    has_values = np.isfinite(values).any(axis=(1, 2))
    indices = [index for index, name in enumerate(names) if has_values[index] and name not in omitted]
    bit_counts = np.array([_DURATION_BITS if name.endswith("_s") else _VALUE_BITS for name in names], "<u4")
    rounded = _round_mantissa(values[indices], bit_counts[indices, None, None])
    matrix = np.vstack([(steps - steps[0]).astype("<f4"), rounded.reshape(-1, len(steps))])
    header = {
        "table": table_id,
        "first": float(steps[0]),
        "last": float(steps[-1]),
        "length": len(steps),
        "columns": [names[index] for index in indices],
        "isSummary": values.shape[1] > 1,
    }
    byte_planes = np.ascontiguousarray(matrix).view(np.uint8).reshape(-1, 4).T
    return ZoomTile(header, bytes(deflate.zlib_compress(byte_planes.tobytes(), 1)))


def _encode_buckets(table_id: TableId, buckets: Buckets) -> ZoomTile:
    columns = slice(1, 1 + len(CHARTED_COLUMNS[table_id[0]]))  # they follow "step"
    values = np.stack([buckets.min(columns), buckets.max(columns), buckets.mean(columns)], axis=1)
    return _encode_tile(table_id, buckets.mean("step"), values)


def read_range_tiles(index: StepIndex, tables: Iterable[Any], low: float, high: float) -> list[ZoomTile]:
    """Return one tile with the steps from `low` to `high` for each (kind, key) pair of `tables`."""
    with np.errstate(all="ignore"):
        buckets_by_table = index.read_range([(kind, key) for kind, key in tables], low, high, _RANGE_BUCKETS)
        return [_encode_buckets(table_id, buckets) for table_id, buckets in buckets_by_table.items()]


def _iterate_report_tiles(index: StepIndex, table_ids: Iterable[TableId]) -> Iterator[ZoomTile]:
    """Yield tiles with every row of each table, and a summary tile of each long table."""
    row_counts: dict[TableId, int] = {}
    for series in index.list_summaries(table_ids):
        table_id = series.table.kind, series.table.key
        if series.row_count > _TILE_ROWS:
            yield _encode_buckets(table_id, series.get_buckets(min(_SUMMARY_BUCKETS, series.row_count // 64)))
        if series.row_count <= _MAX_EMBEDDED_ROWS:
            row_counts[table_id] = series.row_count

    def encode_rows(table_id: TableId, chunks: list[Array]) -> Iterator[ZoomTile]:
        omitted = PHASE_COLUMNS if row_counts[table_id] > _MAX_ROWS_WITH_PHASES else ()
        matrix = np.concatenate(chunks, axis=1)
        for tile_columns in np.array_split(matrix, max(1, matrix.shape[1] // _TILE_ROWS), axis=1):
            yield _encode_tile(table_id, tile_columns[0], tile_columns[1:, None], omitted)

    pending_chunks: defaultdict[TableId, list[Array]] = defaultdict(list)
    pending_row_counts: defaultdict[TableId, int] = defaultdict(int)
    for table_id, chunk in index.iterate_rows():
        if table_id in row_counts:
            pending_chunks[table_id].append(chunk)
            pending_row_counts[table_id] += chunk.shape[1]
            if pending_row_counts[table_id] >= _TILE_ROWS:
                del pending_row_counts[table_id]
                yield from encode_rows(table_id, pending_chunks.pop(table_id))
    for table_id, chunks in pending_chunks.items():
        yield from encode_rows(table_id, chunks)


def render_embedded_tiles(dashboard: Dashboard) -> str:
    """Return HTML that holds the tiles of every trace of `dashboard`, for a page that has no kernel."""
    if not dashboard.get_step_index:
        return ""
    sources = (trace.source for panel in dashboard.panels for trace in panel.traces)
    table_ids = dict.fromkeys((source.kind, source.key) for source in sources if source)
    render_tile = load_macros("components.html").render_zoom_tile
    with np.errstate(all="ignore"):
        tiles = _iterate_report_tiles(dashboard.get_step_index(), table_ids)
        return "".join(str(render_tile(tile.header, b64encode(tile.data).decode())) for tile in tiles)
