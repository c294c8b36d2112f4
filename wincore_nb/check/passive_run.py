"""Runs the checks of `wc.watch` on a shortened run, which is not saved."""

from __future__ import annotations

from time import monotonic
from typing import NamedTuple

import torch

from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.diagnostics.recording.watch_session import WatchSession
from wincore_nb.diagnostics.runs.status import Status
from wincore_nb.diagnostics.watch_options import WatchOptions
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.experiment.loop_driver import LoopDriver
from wincore_nb.memory.peak import PeakMemory

_MIN_EPOCH_STEPS, _MAX_EPOCH_STEPS = 6, 24
_EPOCH_COUNT = 2
_EXTRA_STEPS = 4  # after the last validation pass, which may leave the model in eval mode
_MAX_VALIDATION_BATCHES = 16


class PassiveRun(NamedTuple):
    """`peak_bytes` is the peak of the tensors on a CUDA `device`, or of the process's RAM on the CPU."""

    status: Status
    notes: list[str]
    device: torch.device
    peak_bytes: int | None


def run_passive_checks(driver: LoopDriver, budget_s: float, ignored_codes: list[str]) -> PassiveRun:
    """Watch two shortened epochs with their validation passes. An exception of the user's code propagates."""
    __tracebackhide__ = True
    try:
        return _watch_loop(driver, budget_s, ignored_codes, shortens_epochs=True)
    except (ExperimentError, PermissionError, torch.OutOfMemoryError):
        raise
    except Exception:
        if driver.feed.max_training_batches is None:
            raise
    finally:
        driver.feed.max_training_batches = driver.feed.max_validation_batches = None
    # The code may rely on whole epochs, such as to compare all predictions with an array of labels.
    return _watch_loop(driver, budget_s, ignored_codes, shortens_epochs=False)


def _watch_loop(
    driver: LoopDriver, budget_s: float, ignored_codes: list[str], shortens_epochs: bool
) -> PassiveRun:
    __tracebackhide__ = True
    notes: list[str] = []
    session = WatchSession(WatchOptions(quiet=True, ignore=ignored_codes), is_saved=False)
    try:
        session.start()
        driver.start()
        tensors = [each for model in driver.models for each in model.parameters()]
        device = (tensors or driver.first_steps[0].losses or [torch.zeros(0)])[0].device
        step_count = len(driver.first_steps)
        for step in driver.first_steps:
            step.model_calls.clear()  # their outputs would count towards the peak
        with PeakMemory(device) as peak, driver.stop_at_loop_end(notes):
            started_s = monotonic()
            batch_count = driver.run_step().batch_count
            step_count += 1
            affordable_steps = int(budget_s / _EPOCH_COUNT / max(monotonic() - started_s, 1e-6))
            epoch_steps = min(max(affordable_steps, _MIN_EPOCH_STEPS), _MAX_EPOCH_STEPS)
            if shortens_epochs:
                driver.feed.max_training_batches = epoch_steps * max(1, batch_count)
                driver.feed.max_validation_batches = _MAX_VALIDATION_BATCHES
            while step_count < _EPOCH_COUNT * epoch_steps + _EXTRA_STEPS:
                driver.run_step()
                step_count += 1
    finally:
        with defer_interrupts():
            try:
                driver.stop()
            finally:
                session.close()
    status = session.run.status()
    notes += [note for note in status.notes if not note.startswith("val_loss")]  # a check records no metric
    return PassiveRun(status, notes, device, peak.total_bytes)
