"""Estimates a run's total time per phase from steps of which only a sample have their phases timed."""

from __future__ import annotations

from collections import Counter

import numpy as np

from wincore_nb.diagnostics.rules.rule import RecordObserver, RuleContext
from wincore_nb.record import Record, Rows
from wincore_nb.record.schema import PHASE_COLUMNS, PHASES, Array

WARM_UP_STEPS = 2  # an optimizer's first steps allocate, autotune and compile, so they are not typical
MIN_TIMED_STEPS = 5  # for any conclusion about step time
# A wait that is below both of these is reported as information, however large a fraction it is.
MIN_WARNING_WAIT_PER_STEP_S = 0.002
MIN_WARNING_WAIT_S = 10.0

_MIN_BACKLOG_FRACTION = 0.15  # of a step, for the GPU's lag to count as a backlog
# A single step that is this many times as long as any other is a stall of the process, such as a full garbage
# collection. It would decide the verdict of a short run, so it is excluded.
_MIN_STALL_RATIO = 8
_MIN_STALL_S, _MAX_STALL_S = 0.1, 2.0
_MIN_BETWEEN_EPOCHS_S = 0.02  # per epoch; less than this, or than a steady step, may be noise
_BUCKET_COUNT = 48  # step durations in powers of two, from one microsecond
_CATEGORIES = (*PHASES, "sync", "backlog")


def _find_buckets(step_s: Array) -> np.ndarray:
    exponents = ((step_s * 1e6).view(np.int64) >> 52) - 1022  # as from `np.frexp`, which is much slower
    buckets: np.ndarray = np.minimum(np.maximum(exponents, 0), _BUCKET_COUNT - 1)
    return buckets


class TimeBreakdown(RecordObserver):
    """Accumulates the time of a run's steps by phase.

    Steps are bucketed by duration, and sampled phase times are extrapolated only within their bucket, so one
    slow step is not multiplied. Within a bucket, a timed step is weighted by the sampling interval before it,
    so the densely sampled first steps, which the checks also slow down, stand only for themselves. Steady
    steps exclude warm-up, compilation and each epoch's first step, and their times exclude a single stall.

    Attributes:
        step_count: The number of steady steps.
        timed_step_count: The number of steady steps whose phases were timed.
        first_step: The first steady step.
        first_time_s: When the first steady step ended.
        last_time_s: When the last steady step ended.
        max_data_s: The longest data wait of a steady step.
        epoch_start_count: The number of steps that began an epoch.
        epoch_start_s: The total duration of those steps. "loader_start" is their wait for data.
    """

    def __init__(self) -> None:
        self.step_count = self.timed_step_count = self.epoch_start_count = 0
        self.first_step: int | None = None
        self.first_time_s = self.last_time_s = self.max_data_s = self.epoch_start_s = 0.0
        self._excluded_s = dict.fromkeys(
            ("warm_up", "compilation", "loader_start", "validation", "checkpoint"), 0.0
        )
        self._max_epoch_start_s = 0.0  # without the wait for data
        self._row_counts: Counter[str] = Counter()  # by optimizer
        self._last_timed_indices: dict[str, int] = {}  # by optimizer
        self._bucket_total_s = np.zeros(_BUCKET_COUNT)
        self._bucket_timed_s = np.zeros(_BUCKET_COUNT)
        self._bucket_category_s = np.zeros((len(_CATEGORIES), _BUCKET_COUNT))
        self._is_category_measured = np.zeros(len(_CATEGORIES), dtype=bool)
        # The longest steady step and its weight, while it may be a stall.
        self._stall: tuple[Rows, Array] | None = None
        self._max_step_s = 0.0  # of the other steady steps

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        first_index = self._row_counts[rows.table.key]
        self._row_counts[rows.table.key] += len(rows)
        step_s = np.fmax(rows["step_s"], 0)
        is_compiling = rows["compiled"] > 0
        is_warm_up = ~is_compiling
        is_warm_up[max(0, WARM_UP_STEPS - first_index) :] = False
        is_epoch_start = (rows["loader_start_s"] > 0) & ~is_warm_up & ~is_compiling
        is_steady = ~(is_warm_up | is_compiling | is_epoch_start) & (step_s > 0)
        for category, seconds in (
            ("warm_up", step_s[is_warm_up]),
            ("compilation", step_s[is_compiling]),
            ("loader_start", rows["loader_start_s"][is_epoch_start]),
            ("validation", rows["validation_s"][rows["validation_s"] > 0]),
            ("checkpoint", rows["checkpoint_s"][rows["checkpoint_s"] > 0]),
        ):
            self._excluded_s[category] += float(seconds.sum())
        self.epoch_start_count += int(is_epoch_start.sum())
        self.epoch_start_s += float(step_s[is_epoch_start].sum())
        remaining_s = step_s[is_epoch_start] - rows["loader_start_s"][is_epoch_start]
        self._max_epoch_start_s = float(remaining_s.max(initial=self._max_epoch_start_s))
        weights = self._measure_sampling_intervals(rows, first_index)
        if is_steady.any():
            self._add_steady_steps(rows, weights, is_steady)

    def _measure_sampling_intervals(self, rows: Rows, first_index: int) -> Array:
        """Return, for each timed row, the number of steps since the previous one, and 0 for other rows."""
        offsets, key = np.flatnonzero(~np.isnan(rows["data_s"])), rows.table.key
        intervals = np.zeros(len(rows))
        if len(offsets):
            intervals[offsets] = np.diff(offsets, prepend=self._last_timed_indices.get(key, -1) - first_index)
            self._last_timed_indices[key] = first_index + int(offsets[-1])
        return intervals

    def _add_steady_steps(self, rows: Rows, weights: Array, is_steady: np.ndarray) -> None:
        if self.first_step is None:
            first = int(is_steady.argmax())
            self.first_step, self.first_time_s = int(rows["step"][first]), float(rows["time"][first])
        self.last_time_s = float(rows["time"][-1 - int(is_steady[::-1].argmax())])
        self.step_count += int(np.count_nonzero(is_steady))
        self.timed_step_count += int(np.count_nonzero(is_steady & ~np.isnan(rows["data_s"])))
        if self._stall is None and np.fmax.reduce(rows["step_s"]) < _MIN_STALL_S:
            self._accumulate_times(rows, weights, is_steady)
            return
        index = int(np.where(is_steady, rows["step_s"], 0).argmax())
        candidates = [(Rows(rows.table, rows.values[[index]]), weights[[index]])]
        candidates += [self._stall] if self._stall else []
        (longest, weight), *others = sorted(candidates, key=lambda candidate: -candidate[0]["step_s"][0])
        for other in others:
            self._accumulate_times(*other)
        is_steady[index] = False
        self._accumulate_times(rows, weights, is_steady)
        min_stall_s = max(_MIN_STALL_S, _MIN_STALL_RATIO * self._max_step_s)
        is_first = longest["time"][0] == self.first_time_s  # it may be the only steady step
        is_timed = not np.isnan(longest["data_s"][0])  # otherwise the verdict asks for every step to be timed
        if is_timed and not is_first and min_stall_s <= longest["step_s"][0] <= _MAX_STALL_S:
            self._stall = longest, weight
        else:
            self._stall = None
            self._accumulate_times(longest, weight)

    def _accumulate_times(self, rows: Rows, weights: Array, is_included: np.ndarray | bool = True) -> None:
        all_step_s = np.where(is_included, rows["step_s"], 0)
        self._max_step_s = float(all_step_s.max(initial=self._max_step_s))
        self._bucket_total_s += np.bincount(_find_buckets(all_step_s), all_step_s, _BUCKET_COUNT)
        # Most steps of a long run have only a duration.
        is_missing = [np.isnan(rows[column]) for column in (*PHASE_COLUMNS, "sync_s", "gpu_lag_s")]
        indices = np.flatnonzero(~np.logical_and.reduce(is_missing) & is_included)
        self._accumulate_phase_times(Rows(rows.table, rows.values.T[:, indices].T), weights[indices])

    def _accumulate_phase_times(self, rows: Rows, weights: Array) -> None:
        step_s, lag_s = rows["step_s"], rows["gpu_lag_s"]
        backlog_s = np.where(np.isnan(lag_s), np.nan, step_s * (lag_s > _MIN_BACKLOG_FRACTION * step_s))
        category_s = np.array([*(rows[column] for column in PHASE_COLUMNS), rows["sync_s"], backlog_s])
        is_measured = ~np.isnan(category_s)
        self.max_data_s = float(np.fmax.reduce(rows["data_s"], initial=self.max_data_s))
        self._is_category_measured |= is_measured.any(axis=1)
        buckets = _find_buckets(step_s)
        self._bucket_timed_s += np.bincount(buckets, step_s * weights, _BUCKET_COUNT)
        timed_category_s = np.where(is_measured, category_s, 0) * weights
        for totals_s, seconds in zip(self._bucket_category_s, timed_category_s, strict=True):
            totals_s += np.bincount(buckets, seconds, _BUCKET_COUNT)

    @property
    def total_s(self) -> float:
        """The duration of the steady steps."""
        return float(self._bucket_total_s.sum())

    @property
    def measured_s(self) -> float:
        """The part of `total_s` that timed steps stand for, which `estimate_seconds` accounts for."""
        return float(self._get_represented_seconds().sum())

    def _get_represented_seconds(self) -> Array:
        """Return, by bucket, the duration of the steps that its timed steps stand for.

        Timing makes a step longer, so a bucket with no timed step is added to the next, if that has one.
        """
        is_timed = self._bucket_timed_s > 0
        represented_s = self._bucket_total_s.copy()
        represented_s[1:] += (self._bucket_total_s * ~is_timed)[:-1]
        return represented_s * is_timed

    def estimate_seconds(self) -> dict[str, float | None]:
        """Estimate the seconds of `measured_s` by category, with None for one that was never measured.

        The categories are the phases, "sync" for the host's waits for the GPU, and "backlog" for the steps in
        which the GPU lagged behind the host.
        """
        timed_s = self._bucket_timed_s
        weights = np.divide(
            self._get_represented_seconds(), timed_s, out=np.zeros(_BUCKET_COUNT), where=timed_s > 0
        )
        totals_s = (self._bucket_category_s * weights).sum(axis=1)
        return {
            category: float(totals_s[index]) if self._is_category_measured[index] else None
            for index, category in enumerate(_CATEGORIES)
        }

    def get_excluded_seconds(self, record: Record) -> dict[str, float]:
        """Return the seconds outside the steady steps by category, including those after the last step."""
        trailing_s = record.facts.get("trailing_s", {})
        excluded_s = {name: seconds + trailing_s.get(name, 0.0) for name, seconds in self._excluded_s.items()}
        if between_epochs_s := self._estimate_between_epochs_seconds():
            excluded_s["between_epochs"] = between_epochs_s
        return excluded_s | ({"stall": float(self._stall[0]["step_s"][0])} if self._stall else {})

    def _estimate_between_epochs_seconds(self) -> float:
        """Estimate the time of code between epochs, such as plotting, which is part of an epoch's first step.

        The longest of those steps may be a stall, so it counts as the mean of the others.
        """
        count = self.epoch_start_count
        if count < 2 or not self.step_count:
            return 0.0
        mean_s = (self.epoch_start_s - self._excluded_s["loader_start"] - self._max_epoch_start_s) / (
            count - 1
        )
        steady_s = self.total_s / self.step_count
        excess_s = mean_s - steady_s
        return count * excess_s if excess_s > max(_MIN_BETWEEN_EPOCHS_S, steady_s) else 0.0

    def get_recurring_seconds(self, record: Record) -> float:
        """Return the run's duration without warm-up and compilation, which a longer run would amortize."""
        excluded_s = self.get_excluded_seconds(record)
        return self.total_s + self.epoch_start_s + excluded_s["validation"] + excluded_s["checkpoint"]
