"""Selects the entries of each trial of a run, so that a trial can be opened as a run of its own."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from wincore_nb.diagnostics.issue import get_check_fact_name
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.record import Entry, Event, Record, Rows, TableSchema
from wincore_nb.record.format import BlockDecoder, BlockEncoder
from wincore_nb.record.trials import TRIAL_FACT_PREFIX, Trial, split_metric_rows

_MAX_BLOCK_ROWS = 2**14  # keeps an imported log's blocks below `MAX_BLOCK_BYTES`


def create_trial_data(record: Record, trials: Sequence[Trial]) -> list[RunData]:
    """Return a record and a rule engine for each trial, with the run's start event and facts, and no rows."""
    # A probe's findings belong to the whole run, since they do not name their trial.
    run_prefixes = TRIAL_FACT_PREFIX, get_check_fact_name("")
    facts = {key: value for key, value in record.facts.items() if not key.startswith(run_prefixes)}
    all_data = []
    for trial in trials:
        data = RunData()
        data.add_entry(Event("start", {**record.start, "name": trial.name}))
        data.add_entry(
            Event("fact", {**facts, "user_config": {**facts.get("user_config", {}), **trial.config}})
        )
        all_data.append(data)
    return all_data


def split_entries(entries: Iterable[Entry], trials: Sequence[Trial]) -> Iterator[tuple[int, Rows]]:
    """Yield the steps, layer norms and metrics among `entries`, each with the index of its trial."""
    index_by_optimizer = {label: i for i, trial in enumerate(trials) for label in trial.optimizers}
    metric_tables: dict[str, TableSchema] = {}  # frames join the rows of identical table objects
    for entry in entries:
        if isinstance(entry, Event):
            continue
        if entry.table.kind == "metrics":
            for index, rows in split_metric_rows(entry, trials):
                if not trials[index].is_concurrent:
                    yield index, Rows(metric_tables.setdefault(rows.table.key, rows.table), rows.values)
        elif entry.table.kind != "hardware" and entry.table.key in index_by_optimizer:
            yield index_by_optimizer[entry.table.key], entry


class TrialEntries:
    """Splits a run's entries by trial in one pass, on first use, and keeps them compressed."""

    def __init__(self, read_entries: Callable[[], Iterable[Entry]], trials: Sequence[Trial]) -> None:
        self._read_entries, self._trials = read_entries, trials

    @cached_property
    def _blocks_by_trial(self) -> list[list[bytes]]:
        encoders = [BlockEncoder() for _ in self._trials]
        blocks: list[list[bytes]] = [[] for _ in self._trials]
        for index, rows in split_entries(self._read_entries(), self._trials):
            for start in range(0, len(rows), _MAX_BLOCK_ROWS):
                chunk = Rows(rows.table, rows.values[start : start + _MAX_BLOCK_ROWS])
                blocks[index].append(encoders[index].encode_block([chunk]))
        return blocks

    def read_trial(self, index: int) -> Iterator[Entry]:
        """Yield the steps, layer norms and metrics of the trial at `index`."""
        content = b"".join(self._blocks_by_trial[index])
        return BlockDecoder().read_entries(io.BytesIO(content), len(content))
