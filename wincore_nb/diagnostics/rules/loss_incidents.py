"""Finds the periods in which the loss is above its baseline.

Thresholds are relative to two quantities. The *noise* is the largest recent excess of a value over its
block's median. The *scale* is the larger of the loss's magnitude and a fraction of its decrease so far, which
keeps it meaningful for a loss near or below zero.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from math import inf, isnan, nan

import numpy as np

from wincore_nb.diagnostics.rules.blocks import (
    HEAVY_TAIL_RATIO,
    HISTORY_BLOCKS,
    BlockArrays,
    SeriesBlock,
    compute_median,
    reduce_windows,
    sort_elementwise,
)
from wincore_nb.diagnostics.rules.rule import MAX_INCIDENT_GAP_STEPS, MAX_INCIDENTS
from wincore_nb.record.schema import Array

_SPIKE_NOISE_FACTOR = 4.0
_DRIFT_NOISE_FACTOR = 2.5
_MIN_NOISE_BLOCKS = 6  # with fewer blocks, the range of all values replaces the noise
_SPIKE_RANGE_FACTOR = 6.0
_SCALE_PROGRESS_FRACTION = 0.3
SIGNIFICANT_SCALE_FRACTION = 0.3
_SIGNIFICANT_PROGRESS_FRACTION = 0.4  # a gradual rise that undoes this much progress is significant too
_RECOVERY_SCALE_FRACTION = 0.15


@dataclass
class LossIncident:
    """A period of elevated loss. The fields without defaults describe its start."""

    first_step: int
    baseline: float
    scale: float
    is_sudden: bool  # as opposed to a gradual rise
    is_lr_restart: bool  # the learning rate had just increased to an earlier value
    is_heavy_tailed: bool
    previous_max: float
    noise: float
    last_step: int = 0
    peak: float = -inf
    peak_step: int = 0
    max_median: float = -inf
    median: float = nan
    lr: float = nan
    elevated_row_count: int = 0  # of the latest occurrence
    occurrence_count: int = 1
    is_ongoing: bool = True


class LossIncidentDetector:
    """Estimates the baseline and noise from normal blocks, and tracks the incidents in the others."""

    def __init__(self) -> None:
        self.threshold = inf
        self.initial_loss = self.baseline = nan
        self.incidents: list[LossIncident] = []
        self._medians: deque[float] = deque(maxlen=4)
        self._ranges: deque[float] = deque(maxlen=4)
        self._excesses: deque[float] = deque(maxlen=HISTORY_BLOCKS)  # of a block's maximum over its median
        self._block_count = 0
        self._min_loss, self._max_loss, self._best_smoothed = inf, -inf, inf
        self._max_lr = nan
        self._stable_step = 0  # the last step at which the loss was near its best
        self._stable_lr = self._stable_max_lr = nan
        self._scale = self._mean_excess = self._noise = 0.0

    def add_block(self, block: SeriesBlock) -> None:
        if self.incidents and self.incidents[-1].is_ongoing:
            self._update_incident(self.incidents[-1], block)
        elif block.max > self.threshold:
            first_step = block.find_first_step_above(self.threshold)
            self._start_incident(block, first_step, self.baseline, is_sudden=True)
        else:
            self._update_baseline(block)

    def add_normal_blocks(self, blocks: BlockArrays) -> int:
        """Apply `_update_baseline` to the leading blocks in which it would detect nothing, all at once."""
        if (self.incidents and self.incidents[-1].is_ongoing) or len(self._excesses) < HISTORY_BLOCKS:
            return 0
        excesses, ranges = blocks.max - blocks.median, blocks.max - blocks.min
        recent_medians = _list_window_items(self._medians, blocks.median)
        smoothed = sum(recent_medians) / len(recent_medians)
        baseline = _select_median(recent_medians)
        best = np.minimum.accumulate(np.minimum(smoothed, self._best_smoothed))
        noise = reduce_windows(np.maximum, self._excesses, excesses)
        mean_excess = reduce_windows(np.add, self._excesses, excesses) / HISTORY_BLOCKS
        progress, rise = self.initial_loss - best, smoothed - best
        scale = np.maximum(np.abs(baseline), _SCALE_PROGRESS_FRACTION * progress)
        threshold = baseline + np.maximum(_SPIKE_NOISE_FACTOR * noise, SIGNIFICANT_SCALE_FRACTION * scale)
        lost_progress = np.maximum(
            _SIGNIFICANT_PROGRESS_FRACTION * progress, _RECOVERY_SCALE_FRACTION * scale
        )
        is_abnormal = (blocks.max > np.append(self.threshold, threshold[:-1])) | (
            (blocks.median >= smoothed)
            & (rise > np.minimum(SIGNIFICANT_SCALE_FRACTION * scale, lost_progress))
            & (rise > _DRIFT_NOISE_FACTOR * mean_excess)
            & (rise > _select_median(_list_window_items(self._ranges, ranges)))
        )
        count = int(is_abnormal.argmax()) if is_abnormal.any() else len(blocks)
        if (last := count - 1) <= 0:
            return 0
        # The last normal block is added singly, which derives the other estimates from these.
        self._block_count += last
        for history, values in (
            (self._medians, blocks.median),
            (self._excesses, excesses),
            (self._ranges, ranges),
        ):
            history.extend(values[:last][-HISTORY_BLOCKS:].tolist())
        self._best_smoothed = float(best[last - 1])
        self._max_loss = float(blocks.max[:last].max(initial=self._max_loss))
        self._update_learning_rates(blocks[:last], (smoothed <= best + mean_excess)[:last])
        self._update_baseline(*blocks[last:count].list_blocks())
        return count

    def _update_learning_rates(self, blocks: BlockArrays, is_stable: np.ndarray) -> None:
        if is_stable.any():
            index = len(blocks) - 1 - int(is_stable[::-1].argmax())
            self._stable_step = int(blocks.steps[index, -1])
            self._stable_lr = float(blocks.lr[index])
            self._stable_max_lr = float(np.fmax.reduce(blocks.lr[: index + 1], initial=self._max_lr))
        self._max_lr = float(np.fmax.reduce(blocks.lr, initial=self._max_lr))

    def _update_baseline(self, block: SeriesBlock) -> None:
        """Update the estimates and `threshold` from a block with no spike, and detect a gradual rise."""
        medians, excesses = self._medians, self._excesses
        if not self._block_count:
            self.initial_loss = block.median
        self._block_count += 1
        medians.append(block.median)
        excesses.append(block.max - block.median)
        self._ranges.append(block.max - block.min)
        smoothed = sum(medians) / len(medians)
        self.baseline = compute_median(medians)
        self._best_smoothed = min(self._best_smoothed, smoothed) if len(medians) > 2 else smoothed
        self._max_loss = max(self._max_loss, block.max)
        self._noise = max(excesses)
        self._mean_excess = sum(excesses) / len(excesses)
        progress = self.initial_loss - self._best_smoothed
        self._scale = max(abs(self.baseline), _SCALE_PROGRESS_FRACTION * progress)
        significant_rise = SIGNIFICANT_SCALE_FRACTION * self._scale
        is_early = self._block_count < _MIN_NOISE_BLOCKS
        if is_early:
            self._min_loss = min(self._min_loss, block.min)
            margin = _SPIKE_RANGE_FACTOR * (self._max_loss - self._min_loss)
        else:
            margin = _SPIKE_NOISE_FACTOR * self._noise
        self.threshold = self.baseline + max(margin, significant_rise)
        if block.lr > self._max_lr or isnan(self._max_lr):
            self._max_lr = block.lr
        if smoothed <= self._best_smoothed + self._mean_excess or is_early:
            self._stable_step = int(block.steps[-1])
            self._stable_lr, self._stable_max_lr = block.lr, self._max_lr
        elif block.median >= smoothed and self._is_drift(smoothed - self._best_smoothed, progress):
            self._start_incident(block, self._stable_step, self._best_smoothed, is_sudden=False)

    def _is_drift(self, rise: float, progress: float) -> bool:
        """Return whether a gradual `rise` above the best loss is significant and exceeds the noise."""
        lost_progress = max(_SIGNIFICANT_PROGRESS_FRACTION * progress, _RECOVERY_SCALE_FRACTION * self._scale)
        significant_rise = min(SIGNIFICANT_SCALE_FRACTION * self._scale, lost_progress)
        min_rise = max(significant_rise, _DRIFT_NOISE_FACTOR * self._mean_excess)
        # The loss of small batches gets noisier as the model learns, which the newest ranges show first.
        return rise > min_rise and rise > compute_median(self._ranges)

    def _start_incident(self, block: SeriesBlock, step: int, baseline: float, is_sudden: bool) -> None:
        """Start an incident at `step`, or resume the previous one if it is recent."""
        previous = self.incidents[-1] if self.incidents else None
        if previous and block.steps[0] > previous.last_step:  # a gradual rise starts after the last recovery
            step = max(step, previous.last_step)
        if previous and (
            abs(step - previous.last_step) <= MAX_INCIDENT_GAP_STEPS or len(self.incidents) >= MAX_INCIDENTS
        ):
            previous.is_ongoing, previous.baseline, previous.elevated_row_count = True, baseline, 0
            previous.occurrence_count += 1
        else:
            incident = LossIncident(
                first_step=step,
                baseline=baseline,
                scale=self._scale,
                is_sudden=is_sudden,
                is_lr_restart=1.5 * self._stable_lr < block.lr <= 1.05 * self._stable_max_lr,
                is_heavy_tailed=self._noise > min(abs(self.baseline), HEAVY_TAIL_RATIO * self._mean_excess),
                previous_max=self._max_loss,
                noise=self._noise,
            )
            self.incidents.append(incident)
        self._update_incident(self.incidents[-1], block)

    def _update_incident(self, incident: LossIncident, block: SeriesBlock) -> None:
        """Add `block` to an ongoing incident, and end it if the loss has recovered."""
        recovery_loss = incident.baseline + max(
            2 * self._mean_excess, _RECOVERY_SCALE_FRACTION * incident.scale
        )
        if block.max > incident.peak:
            incident.peak, incident.peak_step = block.max, block.max_step
        incident.median, incident.lr = block.median, block.lr
        incident.max_median = max(incident.max_median, block.median)
        is_median_normal = block.median <= recovery_loss
        if elevated_count := block.count_values_above(self.threshold if is_median_normal else recovery_loss):
            incident.elevated_row_count += elevated_count
            incident.last_step = int(block.steps[-1])
        if is_median_normal and block.values[-1] <= self.threshold:
            incident.is_ongoing = False
            if incident.elevated_row_count <= 1:  # a single outlier counts as noise from now on
                self._excesses.append(incident.peak - incident.baseline)
            self._medians.extend([block.median] * 3)
            self._update_baseline(block._replace(max=block.median))


def _list_window_items(history: deque[float], values: Array) -> list[Array]:
    """Return each item of the full `history`, as it is after each of `values` is appended."""
    series = np.concatenate([history, values])
    return [series[index + 1 : index + 1 + len(values)] for index in range(len(history))]


def _select_median(arrays: list[Array]) -> Array:
    return sort_elementwise(arrays)[len(arrays) // 2]
