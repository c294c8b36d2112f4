"""A Gantt chart as plain data, with downsampling for a page and a text layout for a terminal."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from wincore_nb.results.formatting import format_table, sanitize_text

_TEXT_COLUMNS, _MAX_BLOCKS = 100, 8192
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


class GanttBlock(NamedTuple):
    """One interval in a lane of a `GanttChart`."""

    kind: str  # the text layout shows its first letter
    label: str
    start: float
    end: float
    marked: bool = False


@dataclass(frozen=True)
class GanttChart:
    """Named lanes of time-ordered blocks, on an axis from 0 to `span` with evenly spaced `ticks`."""

    title: str
    lanes: Sequence[tuple[str, Sequence[GanttBlock]]]
    span: float
    ticks: Sequence[str]
    mark_label: str = ""  # the legend entry for blocks with `marked=True`

    def list_kinds(self) -> list[str]:
        """Return the distinct block kinds, in order of first appearance."""
        return list(dict.fromkeys(block.kind for _, blocks in self.lanes for block in blocks))

    def count_blocks(self) -> int:
        return sum(len(blocks) for _, blocks in self.lanes)

    def get_end_time(self) -> float:
        return max(blocks[-1].end for _, blocks in self.lanes if blocks)

    @cached_property
    def slot_count(self) -> float:
        """The number of short blocks that would fill the axis, ignoring the shortest tenth."""
        lengths = sorted(block.end - block.start for _, blocks in self.lanes for block in blocks)
        return self.span / (lengths[len(lengths) // 10] or self.span)

    def downsample_lanes(self) -> Sequence[tuple[str, Sequence[GanttBlock]]]:
        """Return the lanes, or unlabelled samples of them if they have too many blocks to draw."""
        if self.count_blocks() <= _MAX_BLOCKS:
            return self.lanes
        columns, lanes = min(1000, _MAX_BLOCKS // len(self.lanes)), []
        for name, blocks in self.lanes:
            merged, start = [], 0.0
            for kind, group in groupby(
                block and block.kind for block in self._sample_blocks(blocks, columns)
            ):
                end = start + len(list(group)) * self.span / columns
                merged += [GanttBlock(kind, "", start, end)] if kind else []
                start = end
            lanes.append((name, merged))
        return lanes

    def _sample_blocks(self, blocks: Sequence[GanttBlock], columns: int) -> list[GanttBlock | None]:
        """Return the block that is active at one time in each column, or None where the lane is idle."""
        # If a column is wider than a block, evenly spaced samples could alias onto one kind of block.
        jitter = _GOLDEN_RATIO_CONJUGATE if self.slot_count > 1.001 * columns else 0.0
        times = [(column + (0.5 + column * jitter) % 1) * self.span / columns for column in range(columns)]
        indices = [bisect_right(blocks, time, key=lambda block: block.start) - 1 for time in times]
        return [
            blocks[i] if i >= 0 and t < blocks[i].end else None for i, t in zip(indices, times, strict=True)
        ]

    def __str__(self) -> str:
        columns_per_slot = min(4, int(_TEXT_COLUMNS / self.slot_count + 1e-6))
        columns = round(columns_per_slot * self.slot_count) or _TEXT_COLUMNS
        max_label_length = max(len(block.label) for _, blocks in self.lanes for block in blocks)
        rows, end = [], self.get_end_time()
        for name, blocks in self.lanes:
            row = ""
            for block, group in groupby(self._sample_blocks(blocks, columns)):
                width = len(list(group))
                letter = (
                    "." if block is None else block.kind[0].lower() if block.marked else block.kind[0].upper()
                )
                labelled = block is not None and min(columns_per_slot, width) > max_label_length
                row += (letter + block.label).ljust(width, "-") if block and labelled else letter * width
            rows.append([name, row[: round(columns * end / self.span)]])
        legend = [*(f"{kind[0].upper()} {kind}" for kind in self.list_kinds()), ". idle"]
        legend += [f"lower case: {self.mark_label}"] if self.mark_label else []
        legend += [] if columns_per_slot else ["sampled"]
        axis = self.ticks[0] + self.ticks[-1].rjust(columns - len(self.ticks[0]))
        return (
            sanitize_text(f"{self.title} ({', '.join(legend)})")
            + "\n"
            + format_table(rows[0], [*rows[1:], ["", axis]])
        )
