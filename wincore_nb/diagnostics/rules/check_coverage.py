"""Decides whether a check that found nothing has passed, or had too little data to run."""

from __future__ import annotations

from typing import NamedTuple

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import get_check_fact_name
from wincore_nb.record import Record
from wincore_nb.record.schema import TableKind


class RequiredMeasurement(NamedTuple):
    """The recorded values that a check reads.

    Attributes:
        plural_noun: What the values are called in a check's reason.
        columns: The columns, any one of which is sufficient.
        min_count: The number of values in one table below which the check cannot find anything.
        table_kind: The kind of table that has the columns. For "hardware", only those of GPUs count.
    """

    plural_noun: str
    columns: tuple[str, ...]
    min_count: int = 1
    table_kind: TableKind = "steps"


def assess_measurement(
    code: str, record: Record, measurement: RequiredMeasurement, conclusion: str
) -> CheckResult:
    """Return a pass with `conclusion` if the run has enough values of `measurement`, and otherwise a skip."""
    noun, columns, min_count, table_kind = measurement
    max_count = 0
    for key, series in reversed(record.tables[table_kind].items()):
        if (table_kind, key) != ("hardware", "cpu"):
            counts = [series.count_values(column) for column in columns if column in series.table.index]
            max_count = max([max_count, *counts])
            if max_count >= min_count:
                return CheckResult(code, "passed", f"{conclusion} ({noun}: {max_count:,}).")
    if max_count:
        return CheckResult(code, "skipped", f"It needs {min_count} {noun}, and the run has {max_count}.")
    return CheckResult(code, "skipped", f"The run has no {noun}.")


def assess_probe_report(code: str, record: Record) -> CheckResult:
    """Return the outcome that a probe has published with a `CheckReporter`."""
    fact = record.facts.get(get_check_fact_name(code), {})
    if "passed" in fact:
        return CheckResult(code, "passed", fact["passed"])
    if fact.get("findings"):
        return CheckResult(code, "passed", "The rest of the run shows that the observed pattern is harmless.")
    if "skipped" in fact:
        return CheckResult(code, "skipped", fact["skipped"])
    if record.start.get("source"):
        return CheckResult(code, "skipped", "It observes the running program, and this is an imported log.")
    return CheckResult(code, "skipped", "The run did not record what this check inspects.")
