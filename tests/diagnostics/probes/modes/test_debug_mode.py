"""`debug_mode_enabled`, for anomaly detection and CUDA_LAUNCH_BLOCKING."""

import pytest
import torch

from tests.diagnostics.probes.modes.programs import CODES, X, Y, assert_bug_is_reported_at_step
from tests.diagnostics.probes.silent_bug_programs import (
    create_classifier,
    create_step,
    slice_batches,
    watch_issues,
)


def leave_anomaly_detection_on(is_buggy):
    with torch.autograd.set_detect_anomaly(is_buggy):  # fault
        take_step = create_step(create_classifier())
        for batch in slice_batches(X[:128], Y[:128]):
            take_step(*batch)


def test_anomaly_detection_is_reported_at_its_line():
    assert_bug_is_reported_at_step(leave_anomaly_detection_on, "debug_mode_enabled", 0)


@pytest.mark.gpu
def test_launch_blocking_is_reported_on_a_gpu(monkeypatch):
    take_step = create_step(create_classifier(device="cuda"))
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    (issue,) = watch_issues(take_step, CODES, X.cuda(), Y.cuda())
    assert issue.data["setting"] == "CUDA_LAUNCH_BLOCKING"
