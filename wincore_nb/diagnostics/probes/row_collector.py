"""Collects the rows of all training threads, and adds the background threads' time to their overhead."""

from __future__ import annotations

from collections import defaultdict

from wincore_nb.diagnostics.probes.pending_rows import PendingRows
from wincore_nb.diagnostics.probes.probe_host import ProbeHost
from wincore_nb.diagnostics.probes.row_builder import RowBuilder
from wincore_nb.diagnostics.probes.step_tracker import StepTracker
from wincore_nb.record import Rows, TableSchema


class RowCollector:
    """Merges the buffers of all threads in time order, since threads may share an optimizer."""

    def __init__(self, host: ProbeHost) -> None:
        self.builders: list[RowBuilder] = []
        self._host = host
        self._charged_background_s = 0.0
        self._pending: defaultdict[TableSchema, PendingRows] = defaultdict(PendingRows)

    def add_thread(self, steps: StepTracker) -> None:
        self.builders.append(RowBuilder(steps, self._host, self._pending))

    def collect_rows(self, wait: bool) -> list[Rows]:
        """Return the rows of the buffers that are ready. The caller holds `AsyncReadback.lock`."""
        remaining = {each: count for each in list(self.builders) if (count := len(each.closed_buffers))}
        while remaining:
            builder = min(remaining, key=RowBuilder.get_next_time_s)
            count = remaining.pop(builder)
            batch_size = 1 if remaining else count
            if builder.consume_buffers(batch_size, wait) and count > batch_size:
                remaining[builder] = count - batch_size
        all_rows = [pending.build_rows(table) for table, pending in self._pending.items() if table.key]
        all_rows.sort(key=lambda rows: rows.table.kind == "steps")  # last, so the rules are evaluated once
        self._pending.clear()
        if step_rows := [rows for rows in all_rows if rows.table.kind == "steps"]:
            self._charge_background_time(step_rows)
            self._charge_guard_time(step_rows)
        return all_rows

    def _charge_background_time(self, step_rows: list[Rows]) -> None:
        """Add the background threads' time to `overhead_s`: they hold the GIL, so they delay a busy host."""
        total_s = self._host.get_background_cpu_s()
        new_s, self._charged_background_s = total_s - self._charged_background_s, total_s
        if not any(builder.is_host_ahead for builder in self.builders):
            for rows in step_rows:
                rows["overhead_s"][:] += new_s / sum(map(len, step_rows))

    def _charge_guard_time(self, step_rows: list[Rows]) -> None:
        """Divide the NaN guard's overhead since the last call evenly among the rows."""
        if overheads_s := self._host.guard_overheads_s:
            total_s = sum(overheads_s.popleft() for _ in range(len(overheads_s)))
            for rows in step_rows:
                rows["overhead_s"][:] += total_s / sum(map(len, step_rows))
