"""Recommends a change for each bottleneck, based on the run's DataLoader and machine."""

from __future__ import annotations

from math import ceil
from typing import Any, NamedTuple

from wincore_nb.diagnostics.rules.bottleneck_classifier import INPUT_BOUND_FRACTION
from wincore_nb.diagnostics.rules.objective import REINFORCEMENT_LEARNING_FACT
from wincore_nb.record import Record
from wincore_nb.results.formatting import format_count, sanitize_text

MAX_IO_WORKERS = 16  # each worker is a process with its own memory
MAX_SPAWNED_IO_WORKERS = 8  # a spawned worker also imports torch again
_MAX_IO_BOUND_CPU_FRACTION = 0.5  # CPU seconds per second of loading, below which a loader is blocked on I/O


class Recommendation(NamedTuple):
    """Advice in words, and optionally Python code that applies it when pasted into a cell."""

    text: str
    code: str = ""


NO_RECOMMENDATION = Recommendation("")
COMMUNICATION_RECOMMENDATION = Recommendation(
    "Exchange gradients less often, with larger batches or wc.precision.accumulate. "
    "%topology --bench measures the links."
)
BETWEEN_EPOCHS_RECOMMENDATION = Recommendation(
    "Check the plotting, metrics and logging after each epoch, and run them less often."
)
CHECKPOINT_RECOMMENDATION = Recommendation(
    "Save less often, save only the trained parameters, or write to a faster disk."
)
_PREPROCESSING_ADVICE = "do the per-sample work (decoding, tokenizing, resizing) once, before training"
_TUNE_ADVICE = "%%tune on the training cell measures the speed-up and prints the code."


def _format_loader_code(loader: dict[str, Any], **changes: Any) -> str:
    """Return code that replaces the loader with one that differs only in `changes`."""
    name = loader.get("variable") or "loader"
    options = ", ".join(f"{key}={value!r}" for key, value in changes.items())
    hint = "" if loader.get("variable") else "  # replace `loader` with your DataLoader's variable"
    return f"import wincore_nb as wc\n{name} = wc.memory.make_loader({name}, {options}){hint}"


def _can_persist_workers(loader: dict[str, Any]) -> bool:
    """Return whether `make_loader` can keep workers between epochs and still load the same data.

    It restarts them when the dataset changes, so with `set_epoch` there is nothing to gain. A run that did
    not record these settings gets False.
    """
    return not (loader["iterable"] or loader.get("worker_init_fn", True) or loader.get("set_epoch", True))


def _get_max_workers(record: Record, cpu_fraction: float | None) -> int:
    """Get the number of workers that fill the spare cores, given the CPU that each one uses."""
    cores: int = record.start["cores"]
    # A model on the CPU needs half of the cores.
    spare_cores = cores - 1 if record.facts.get("gpu") is not None else cores // 2
    if cpu_fraction is None or cpu_fraction >= _MAX_IO_BOUND_CPU_FRACTION:
        return spare_cores
    max_workers = MAX_SPAWNED_IO_WORKERS if record.start["spawns_workers"] else MAX_IO_WORKERS
    supported_workers = int(max(spare_cores, 0.5) / max(cpu_fraction, 0.01))
    return max(spare_cores, min(supported_workers, max_workers))


def recommend_for_input(record: Record, wait_fraction: float, fact_name: str = "loader") -> Recommendation:
    """Recommend a worker count. The code that it returns never changes which samples are loaded.

    Args:
        record: The run.
        wait_fraction: The fraction of the loop's time spent waiting for the loader.
        fact_name: The fact that describes the loader: "loader" or "validation_loader".
    """
    loader = record.facts.get(fact_name)
    if not loader:
        return Recommendation(f"Prefetch batches in a DataLoader with workers, or {_PREPROCESSING_ADVICE}.")
    worker_count = loader["num_workers"]
    cpu_fraction = loader.get("cpu_fraction")
    if not worker_count and record.facts.get(REINFORCEMENT_LEARNING_FACT):
        return Recommendation(
            "Collect experience faster, as with vectorized environments. Do not add workers: each would "
            "have an outdated copy of the policy and of the replay buffer."
        )
    is_io_bound = cpu_fraction is not None and cpu_fraction < _MAX_IO_BOUND_CPU_FRACTION
    # This is the ratio of a batch's loading time to its compute time, plus one worker to absorb jitter.
    needed_workers = ceil((worker_count or wait_fraction) / max(1 - wait_fraction, 0.01)) + 1
    recommended_workers = min(needed_workers, _get_max_workers(record, cpu_fraction))
    alternative = "move the data to faster storage or into memory" if is_io_bound else _PREPROCESSING_ADVICE
    cause = (
        "The loader mostly waits on I/O and uses little CPU, so workers can outnumber cores. " * is_io_bound
    )
    if recommended_workers <= worker_count:
        cores = format_count(record.start["cores"], "core")
        if is_io_bound:
            return Recommendation(
                f"The loader waits on I/O even with {format_count(worker_count, 'worker')}: {alternative}."
            )
        if cpu_fraction is None:
            return Recommendation(
                f"With {cores}, more workers help only if it waits on I/O; otherwise {alternative}."
            )
        return Recommendation(
            f"The loader is CPU-bound, so with {cores} more workers will not help: {alternative}."
        )
    text = f"{cause}Try num_workers={recommended_workers} (now {worker_count})"
    if loader["iterable"]:  # each worker iterates its own copy, so unsharded data would repeat
        return Recommendation(f"{text}, after sharding the dataset with get_worker_info(); or {alternative}.")
    if record.start["spawns_workers"] and not worker_count:
        text += (
            " through wc.memory.make_loader, which lets workers use classes and functions defined in a cell"
        )
    changes: dict[str, Any] = {"num_workers": recommended_workers}
    if _can_persist_workers(loader):
        changes["persistent_workers"] = True
    if record.facts.get("gpu") is not None:
        changes["pin_memory"] = True
    return Recommendation(f"{text}, or {alternative}. {_TUNE_ADVICE}", _format_loader_code(loader, **changes))


def recommend_for_loader_start(record: Record, wait_fraction: float) -> Recommendation:
    """Recommend a change for a run that waits for each epoch's first batch."""
    loader = record.facts.get("loader")
    if not loader or not loader["num_workers"]:
        return recommend_for_input(record, wait_fraction)
    if loader["persistent_workers"]:
        return Recommendation("Make the epochs longer, or keep this small dataset in memory.")
    if not _can_persist_workers(loader):
        return Recommendation(
            "Its workers restart for every epoch: make the epochs longer, or use fewer workers. Persistent "
            "workers could change the data, because they miss set_epoch() and run worker_init_fn only once."
        )
    text = (
        "Its workers restart for every epoch. Rebuild it with wc.memory.make_loader, which keeps them "
        f"between epochs until the dataset changes. {_TUNE_ADVICE}"
    )
    return Recommendation(text, _format_loader_code(loader, persistent_workers=True))


def recommend_for_validation(record: Record) -> Recommendation:
    """Recommend a change for a run that spends much of its time in validation."""
    wait_fraction = (record.facts.get("validation_loader") or {}).get("wait_fraction") or 0.0
    if wait_fraction < INPUT_BOUND_FRACTION:
        return Recommendation("Validate less often, on a subset, or with larger batches.")
    text, code = recommend_for_input(record, wait_fraction, "validation_loader")
    return Recommendation(
        f"Validation waits for its DataLoader about {wait_fraction:.0%} of that time. {text}", code
    )


def recommend_for_transfer(record: Record) -> Recommendation:
    """Recommend a change for a run that waits for host-to-device copies."""
    loader = record.facts.get("loader")
    copy_advice = "with non_blocking=True; transfer the smallest dtype and convert it on the GPU."
    if loader and not loader["pin_memory"]:
        code = _format_loader_code(loader, pin_memory=True)
        return Recommendation(f"Set pin_memory=True and copy {copy_advice} {_TUNE_ADVICE}", code)
    return Recommendation(f"Copy from pinned memory {copy_advice}")


def recommend_for_sync(record: Record) -> Recommendation:
    """Recommend a change for the source line that waited longest for the GPU."""
    sync = record.facts["syncs"][0]
    source = sanitize_text(f"{sync['call']} on line {sync['line']} of {sync['file']}: {sync['code']}", 220)
    if sync["call"] in (".to()", ".cuda()"):
        advice = "Pin the tensor and copy with non_blocking=True."
    else:
        advice = "Keep the value on the GPU, and read it about every 100 steps."
    return Recommendation(f"The longest wait is {source}. {advice}")


def recommend_for_launch(record: Record) -> Recommendation:
    """Recommend a change for a run whose GPU waits for kernel launches."""
    batch_size = (record.facts.get("loader") or {}).get("batch_size")
    larger_batch = f"a larger batch than {batch_size}" if batch_size else "a larger batch"
    return Recommendation(
        f'Try {larger_batch}, fused=True in the optimizer, or torch.compile(model, mode="reduce-overhead"). '
        + _TUNE_ADVICE
    )


def recommend_for_compute(record: Record) -> Recommendation:
    """Recommend `%%tune` for a compute-bound run that leaves a faster precision or optimizer unused."""
    settings = record.facts.get("slow_settings") or {}
    findings = ["the model runs in fp32 on a GPU with Tensor Cores"] if settings.get("fp32") else []
    if settings.get("unfused_optimizer"):
        findings.append("the optimizer is not fused")
    if not findings:
        return NO_RECOMMENDATION
    return Recommendation(f"It could be faster: {', and '.join(findings)}. {_TUNE_ADVICE}")


def recommend_for_other_code(record: Record) -> Recommendation:
    """Recommend a change for a run that spends much of its time outside the model and optimizer."""
    batching = "" if record.facts.get("loader") else "manual batch construction, "
    return Recommendation(f"Check {batching}logging, metrics and saving, and run them less often.")
