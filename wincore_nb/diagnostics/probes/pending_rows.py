"""Collects one table's new rows as Python values, and converts them to an array at once."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wincore_nb.record import Rows, TableSchema
from wincore_nb.record.schema import Array

# What cannot happen on the fast path is zero. What it does not measure stays NaN.
_FAST_PATH_ZEROS = dict.fromkeys(
    ("grad_nonfinite", "loader_start_s", "validation_s", "checkpoint_s", "compiled"), 0
)


@dataclass(slots=True)
class PendingRows:
    """New rows: dicts by column name, fast path steps by column, and lists of all columns."""

    dicts: list[dict[str, float]] = field(default_factory=list)
    fast_columns: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    lists: list[list[float]] = field(default_factory=list)

    def build_rows(self, table: TableSchema) -> Rows:
        """Return all the rows, in step order."""
        if self.lists:
            return Rows(table, np.array(self.lists))
        values = Rows.from_dicts(table, self.dicts).values
        if steps := self.fast_columns.get("step"):
            columns = {name: _convert_column(column) for name, column in self.fast_columns.items()}
            fast_rows = Rows.from_columns(table, len(steps), _FAST_PATH_ZEROS | columns)
            # The result is stored by column, as the rules, the record and the file read it.
            matrix = np.concatenate([values.T, fast_rows.values.T], axis=1)
            values = matrix.take(matrix[table.index["step"]].argsort(kind="stable"), axis=1).T
        return Rows(table, values)


def _convert_column(column: list[Any]) -> Array:
    """Return `column` as an array, with NaN for None. A constant column gives one value, which is faster."""
    is_constant = column[0] == column[-1] and column.count(column[0]) == len(column)
    return np.array(column[:1] if is_constant else column, float)
