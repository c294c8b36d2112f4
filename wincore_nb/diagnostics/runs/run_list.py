"""Lists the saved runs, reading only the first and last blocks of each finished run's file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wincore_nb.diagnostics.runs import run_query, run_table
from wincore_nb.diagnostics.runs.distributed_run import DistributedRun
from wincore_nb.diagnostics.runs.run import Run
from wincore_nb.diagnostics.runs.run_loader import SavedRun
from wincore_nb.diagnostics.runs.run_summary import (
    RunListing,
    build_listing,
    count_smoothed_steps,
    select_ranking_metric,
    summarize_run,
)
from wincore_nb.diagnostics.runs.status import infer_unclosed_state
from wincore_nb.record import RunFileError, run_directory
from wincore_nb.record.format import read_boundary_events, read_last_steps
from wincore_nb.results.formatting import nan_to_none
from wincore_nb.results.result import Result, ResultView

if TYPE_CHECKING:
    import pandas as pd

_MAX_EVALUATED_BYTES = 4 * 2**20  # evaluating the rules on a larger run would make the listing slow


class RunList(Result, list[RunListing]):
    """A list of runs.

    Attributes:
        total: The number of matching runs, including those beyond the limit.
        metric: The metric whose best value the table shows, or None for the primary validation metric.
    """

    total = 0
    metric: str | None = None

    def build_view(self) -> ResultView:
        notes = run_table.describe_omitted_columns(self)
        if not self:
            notes.append("No saved runs were found. Record one with %%watch or wc.watch(), or drop a filter.")
        if self.total > len(self):
            notes.append(f"Showing the first {len(self)} of {self.total:,} runs. Use --all to list all.")
        table = run_table.build_run_table(self, self.metric or select_ranking_metric(self))
        return ResultView("Saved runs", tables=[table], notes=notes)

    def to_frame(self) -> pd.DataFrame:
        """Convert the list to a DataFrame.

        Returns:
            A row per run. The columns are the fields of `RunListing`, each hyperparameter that differs, and
            the best value of each metric, such as "best_val_loss".
        """
        return run_table.build_run_frame(self)


def list_runs(
    folder: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    *,
    pattern: str | None = None,
    where: str | Sequence[str] = (),
    sort: str | None = None,
    reverse: bool = False,
) -> RunList:
    """List the saved runs, by default the newest first.

    A key in `where` and `sort` is a metric, a hyperparameter or its last component ("lr" for
    "optimizer.lr"), or a field of `RunListing`.

    Args:
        folder: The directory that contains the runs. Defaults to the one where new runs are saved.
        limit: The maximum number of runs to list.
        pattern: A name with the wildcards `*`, `?` and `[...]`.
        where: Conditions that a run must all meet, such as "lr<0.01" or "optimizer.name=Adam*".
        sort: A key to sort by. A metric sorts the best first, and any other key in ascending order.
        reverse: Whether to reverse the order.

    Returns:
        A `RunListing` for each run. A damaged run has the state "unreadable".

    Raises:
        FileNotFoundError: `folder` is not a directory.
        ValueError: A condition is malformed, or a key is unknown or ambiguous.
    """
    if folder is not None and not os.path.isdir(folder):
        raise FileNotFoundError(f"folder must be an existing directory, got {os.fspath(folder)!r}.")
    files = run_directory.list_run_files(None if folder is None else Path(folder))
    has_query = bool(pattern or where or sort or reverse)
    listings = list(map(_read_listing, files if has_query else files[:limit]))
    if sort:
        listings = run_query.sort_listings(listings, sort, reverse)
    elif reverse:
        listings.reverse()
    listings = run_query.filter_listings(listings, [where] if isinstance(where, str) else where)
    if pattern:
        listings = run_query.filter_by_pattern(listings, pattern)
    runs = RunList(listings[:limit])
    runs.total = len(listings if has_query else files)
    runs.metric = sort if sort and run_query.is_metric(runs, sort) else None
    return runs


def _build_end_event(run: Run) -> dict[str, Any]:
    with run.lock_record() as (record, status):
        return {"state": status.state, "time": status.elapsed_s, "summary": summarize_run(record, status)}


def _estimate_end_event(file: Path, start: dict[str, Any]) -> dict[str, Any]:
    """Return an end event for a run that has none. For a large file, only the latest steps are read."""
    if file.stat().st_size <= _MAX_EVALUATED_BYTES:
        return _build_end_event(SavedRun(file))
    summary: dict[str, Any] = {}
    time_s = None
    if rows := read_last_steps(file):
        time_s = float(rows["time"][-1])
        step_count = int(rows["step"][-1]) + 1
        losses = rows["loss"][-count_smoothed_steps(step_count) :]
        losses = losses[-1:] if rows["loss_nonfinite"][-1] else losses[np.isfinite(losses)]
        summary = {"steps": step_count, "step_s": nan_to_none(rows["step_s"].mean())}
        summary["loss"] = losses.mean() if len(losses) else None
    return {"state": infer_unclosed_state(start, file), "time": time_s, "summary": summary}


def _read_listing(file: Path) -> RunListing:
    run_id = os.path.basename(os.path.dirname(file))
    try:
        events: dict[str, Any] = dict(read_boundary_events(file))
        start = events["start"]
        end = events.get("end") or _estimate_end_event(file, start)
        if (world_size := start.get("world_size", 1)) > 1:
            if world_size * file.stat().st_size <= _MAX_EVALUATED_BYTES:
                end = _build_end_event(DistributedRun(file.parent))
            elif not end["summary"].get("has_problem"):
                # One rank's file cannot distinguish a straggler from slow communication.
                end["summary"] |= {"verdict": None, "issues": None}
        started = datetime.fromtimestamp(start["started"])
        return build_listing(
            run_id, end["state"], end["summary"], name=start["name"], started=started, seconds=end["time"]
        )
    except (RunFileError, OSError, KeyError):
        # One damaged file must not fail the whole listing. `load_run` reports the cause.
        return RunListing(run_id, "unreadable")
