"""The bottleneck classifier that watched runs and traces share."""

from __future__ import annotations

from collections.abc import Mapping

COMPUTE = "compute"

# The fraction of the time from which each overhead is the bottleneck on its own.
INPUT_BOUND_FRACTION = 0.30
LAUNCH_BOUND_FRACTION = 0.30
SYNC_BOUND_FRACTION = 0.15
_TRANSFER_BOUND_FRACTION = 0.30
_COMMUNICATION_BOUND_FRACTION = 0.30
_OTHER_BOUND_FRACTION = 0.40
COMPUTE_BOUND_FRACTION = 0.50  # compute must exceed this, even if no overhead reaches its threshold
_MIN_SECONDARY_FRACTION = 0.20  # for a second overhead to be mentioned
# The GPU utilization of other processes that makes a verdict unreliable. A desktop compositor or a video
# player stays below this.
MIN_CONTENTION_PERCENT = 20

_THRESHOLDS = {
    "input": INPUT_BOUND_FRACTION,
    "loader_start": INPUT_BOUND_FRACTION,
    "transfer": _TRANSFER_BOUND_FRACTION,
    "communication": _COMMUNICATION_BOUND_FRACTION,
    "launch": LAUNCH_BOUND_FRACTION,
    "other": _OTHER_BOUND_FRACTION,
    "queue": _OTHER_BOUND_FRACTION,
    "validation": _OTHER_BOUND_FRACTION,
    "checkpoint": _OTHER_BOUND_FRACTION,
    "between_epochs": _OTHER_BOUND_FRACTION,
}
_DESCRIPTIONS = {
    "input": "Waiting for data",
    "loader_start": "Waiting for each epoch's first batch",
    "transfer": "Copying between host and GPU",
    "communication": "Waiting on collectives",
    "launch": "Launching kernels",
    "other": "Code outside the model and optimizer",
    "queue": "Waiting in the GPU's queue",
    "validation": "Validation",
    "checkpoint": "Saving checkpoints",
    "between_epochs": "Code between epochs",
}


def classify_bottleneck(overheads: Mapping[str, float], sync_fraction: float = 0.0) -> str:
    """Return the category that limits the measured time.

    Args:
        overheads: Disjoint fractions of the time, by category. The remainder is compute.
        sync_fraction: The part of the "launch" and "other" time that removing GPU syncs would recover.

    Returns:
        The largest category that reaches its threshold. If none does, `COMPUTE` when compute is more than
        half of the time, and otherwise the largest category. "sync" replaces "launch", "other" and `COMPUTE`
        when syncs cause at least half of the host's overhead.
    """
    candidates = [name for name, fraction in overheads.items() if fraction >= _THRESHOLDS[name]]
    if not candidates and 1 - sum(overheads.values()) <= COMPUTE_BOUND_FRACTION:
        candidates = list(overheads)
    category = max(candidates, key=overheads.__getitem__, default=COMPUTE)
    host_fraction = overheads.get("launch", 0.0) + overheads.get("other", 0.0)
    is_sync_bound = sync_fraction >= max(SYNC_BOUND_FRACTION, host_fraction / 2)
    return "sync" if is_sync_bound and category in ("launch", "other", COMPUTE) else category


def describe_secondary_overhead(overheads: Mapping[str, float], category: str) -> str:
    """Describe the largest overhead that the verdict does not name.

    Args:
        overheads: As for `classify_bottleneck`.
        category: The result of `classify_bottleneck`.

    Returns:
        A sentence with a leading space, or "" if no other overhead is large.
    """
    reported = ("launch", "other") if category == "sync" else (category,)
    name = max((name for name in overheads if name not in reported), key=overheads.__getitem__, default=None)
    if name is None or overheads[name] < _MIN_SECONDARY_FRACTION:
        return ""
    return f" {_DESCRIPTIONS[name]} takes another {overheads[name]:.0%}."
