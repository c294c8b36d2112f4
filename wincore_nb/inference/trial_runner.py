"""Measures the latency, throughput, memory and error of each backend on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from wincore_nb import hardware
from wincore_nb._torch.tensor_tree import flatten_tree, list_tensors, map_tensors, unflatten_tree
from wincore_nb.benchmarking.contention import ContentionMonitor
from wincore_nb.benchmarking.timer import Timing, measure_wall_time, synchronize_device
from wincore_nb.inference.backend import PreparedBackend
from wincore_nb.inference.errors import BackendUnavailableError, format_error
from wincore_nb.inference.inputs import (
    BatchLayout,
    CallArguments,
    accept_packed_arguments,
    generate_varied_inputs,
)
from wincore_nb.inference.memory_usage import measure_working_bytes
from wincore_nb.inference.optional_dependencies import MissingDependencyError
from wincore_nb.inference.output_error import compute_output_error
from wincore_nb.inference.range_checks import generate_range_checks
from wincore_nb.inference.results import MIN_CALLS_FOR_P99, BackendTrial
from wincore_nb.inference.tensor_metadata import get_tensor_metadata
from wincore_nb.results.formatting import format_duration, format_number, nan_to_none

_DEFAULT_BATCH_SIZES = (1, 8, 32)
_MAX_LATENCY_CALLS = 1000
_MAX_TIMING_FACTOR = 3  # timing may take this many times `timing_s`, to collect enough calls for a p99
_COMPARISON_MEMORY_FACTOR = 16  # comparing an output allocates float64 copies and differences
_MAX_CALL_S = 1.0  # a default batch size is skipped if one call would take longer


class BackendTrialRunner:
    """Runs the trial of each backend against outputs that the reference computed once.

    The constructor runs the reference on the example, on `extra_calls` and on generated inputs. It
    raises `ValueError` if the outputs cannot be compared. The last four parameters are those of
    `compare`.

    Attributes:
        output: The reference output for the example.
        repeat_error: The relative error between two reference calls on the example.
        batch_sizes: The batch sizes at which throughput is measured, in ascending order.
        notes: Details that apply to all backends.
        contention: Detects other processes that compete for the CPU or GPU during timing.
    """

    def __init__(
        self,
        reference: PreparedBackend,
        example: CallArguments,
        extra_calls: Sequence[CallArguments],
        device: torch.device,
        batch_dim: int,
        batch_sizes: Sequence[int] | None,
        tolerance: float,
        timing_s: float,
    ) -> None:
        self.example, self.device, self.tolerance, self._timing_s = example, device, tolerance, timing_s
        self.batch_layout = BatchLayout(example, batch_dim)
        self.notes = list[str]()
        self._reference = reference
        self.contention = ContentionMonitor(device)
        self.output = self._run_reference(used_example := example.clone_tensors())
        if get_tensor_metadata(used_example.list_tensors()) != get_tensor_metadata(example.list_tensors()):
            raise ValueError(
                "The model changes the shapes or dtypes of its inputs in place (for example, it appends to a "
                "KV cache), so repeated calls are not comparable. Use %infer --generate."
            )
        if not list_tensors(self.output):
            raise ValueError(f"The model returns a {type(self.output).__name__} with no tensor to compare.")
        if compute_output_error(used_example, example):
            self.notes.append("The model modifies its input in place. ONNX and CUDA graphs do not.")
        self.repeat_error = compute_output_error(self._run_reference(example.clone_tensors()), self.output)
        self._batch_sources = [example]
        self._checks = [("the example", example, self.output)]
        try:
            self._checks += [
                ("an input from check_on", call, self._run_reference(call.clone_tensors()))
                for call in extra_calls
            ]
        except Exception as error:  # the model may raise anything
            raise ValueError(f"The model fails on an input from check_on. {format_error(error)}") from error
        self._add_generated_checks()
        if not any(tensor.numel() for _, _, output in self._checks for tensor in list_tensors(output)):
            raise ValueError(
                "The model returns only empty tensors, so no backend can be checked. Pass an example, or "
                "check_on inputs, with a non-empty output."
            )
        self._has_explicit_sizes = batch_sizes is not None
        self.batch_sizes = self._select_batch_sizes(batch_sizes)
        self._batch_cache: dict[int, tuple[CallArguments, Any] | str] = {}

    def _run_reference(self, call: CallArguments) -> Any:
        """Return a copy of the reference output for `call`."""
        tensors, spec = flatten_tree(call.pass_to(self._reference.run))
        return unflatten_tree(spec, map(torch.clone, tensors))  # also copies arrays that the model reuses

    def _add_generated_checks(self) -> None:
        """Add the generated inputs that the reference accepts, within and beyond the example's range."""
        is_example_finite = _is_finite(self.output)
        for varied in generate_varied_inputs(self.example):
            try:
                expected = self._run_reference(varied.clone_tensors())
            except Exception:  # the model rejects these values
                continue
            is_valid = _is_finite(expected) or not is_example_finite
            if is_valid and compute_output_error(varied, self.example):
                self._batch_sources.append(varied)
                self._checks.append(("an input with different values", varied, expected))
        self._checks += generate_range_checks(
            self.example, self.batch_layout.size, self._run_reference, self.tolerance
        )
        if len(self._checks) == 1:
            self.notes.append("No valid input could be generated from the example. Pass more in check_on.")

    def _select_batch_sizes(self, requested: Sequence[int] | None) -> list[int]:
        """Return the example's batch size and the `requested` or default sizes, in ascending order."""
        if not self.batch_layout.size or (requested is None and self.batch_layout.has_unbatched_indices):
            self.notes.append("The inputs have no common batch dimension, so no other batch size was timed.")
            requested = ()
        example_size = self.batch_layout.size or 1
        if requested is None:
            requested = self._list_default_sizes_that_fit(example_size)
            if len(requested) < len(_DEFAULT_BATCH_SIZES):
                self.notes.append("Larger batches might not fit in memory. Request them in batch_sizes.")
        return sorted({example_size, *requested})

    def _list_default_sizes_that_fit(self, example_size: int) -> list[int]:
        """Estimate which default batch sizes fit in memory.

        Trying a size is not safe: the operating system may kill the process, and Windows spills VRAM to RAM.
        """
        call = self.example.clone_tensors()
        working_bytes = measure_working_bytes(lambda: call.pass_to(self._reference.run), self.device) or 0
        output_bytes = sum(tensor.numel() * tensor.element_size() for tensor in list_tensors(self.output))
        used_ram_bytes, total_ram_bytes = hardware.get_ram_bytes()
        free_ram_bytes = total_ram_bytes - used_ram_bytes
        free_bytes = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else free_ram_bytes

        def fits_in_memory(size: int) -> bool:
            scale = size / example_size
            return (
                2 * scale * working_bytes < free_bytes
                and scale * _COMPARISON_MEMORY_FACTOR * output_bytes < free_ram_bytes
            )

        return [size for size in _DEFAULT_BATCH_SIZES if size <= example_size or fits_in_memory(size)]

    def run_trial(
        self, name: str, prepare: Callable[[], PreparedBackend], report_stage: Callable[[str], None]
    ) -> BackendTrial:
        """Prepare and measure one backend.

        Args:
            name: The backend's name.
            prepare: Builds the backend.
            report_stage: Receives the name of each stage as it starts, for the progress bar.

        Returns:
            The trial. An exception of the backend is recorded in its `status` and `reason`, and not
            raised.
        """
        trial, started_s = BackendTrial(name), perf_counter()
        try:
            report_stage("preparing")
            prepared = prepare()
            prepared = replace(prepared, run=accept_packed_arguments(prepared.run, self.example))
            synchronize_device(self.device)
            trial.prepare_s = perf_counter() - started_s + prepared.shared_prepare_s
            trial.ran_on, trial.warm_cache, trial.notes = prepared.ran_on, prepared.warm_cache, prepared.notes
            trial.instead_of = prepared.instead_of
            if browser := prepared.browser:
                trial.download_bytes = browser.download_bytes
                trial.load_s, trial.first_call_s = browser.load_s, browser.first_call_s
            self._measure_backend(trial, prepared, report_stage)
        except MissingDependencyError as error:
            return BackendTrial(name, "missing", reason=f"{error.problem}.", install=error.install)
        except BackendUnavailableError as error:
            return BackendTrial(name, error.status, reason=str(error))
        except Exception as error:  # a backend may raise anything
            return BackendTrial(name, "failed", reason=format_error(error))
        return trial

    def _measure_backend(
        self, trial: BackendTrial, prepared: PreparedBackend, report_stage: Callable[[str], None]
    ) -> None:
        """Store the latency, memory, throughput, error and status of `prepared` in `trial`."""
        run = prepared.run
        report_stage("timing")
        timing = self._measure_latency(prepared)
        trial.p50_s = timing.median_s
        trial.p99_s = nan_to_none(timing.p99_s)
        trial.calls = timing.call_count
        trial.peak_bytes = prepared.measure_peak_bytes()
        # Running all checks before comparing any detects an output that the next call overwrites.
        outputs = [call.clone_tensors().pass_to(run) for _, call, _ in self._checks]
        prepared.raise_on_fallback()
        errors = [
            (compute_output_error(actual, expected), description)
            for actual, (description, _, expected) in zip(outputs, self._checks, strict=True)
        ]
        del outputs
        for batch_size in self.batch_sizes:
            report_stage(f"batch {batch_size}")
            try:
                errors += self._measure_throughput(trial, prepared, batch_size)
            except Exception as error:
                trial.skipped_batch_sizes[batch_size] = (
                    str(error) if isinstance(error, ValueError) else format_error(error)
                )
            prepared.release_extra_graphs()
        trial.error, worst_input = max(errors, key=lambda pair: pair[0])
        trial.status = "right"
        trial.run = None if prepared.browser else run
        if trial.error > self.tolerance and trial.backend not in ("eager", "reference"):
            trial.status = "inexact"
            if errors[0][0] <= self.tolerance and trial.error > 10 * errors[0][0]:
                trial.reason = (
                    "The output is within tolerance on the example, but has an error of "
                    f"{format_number(trial.error)} on {worst_input}."
                )

    def _measure_latency(self, prepared: PreparedBackend) -> Timing:
        call = self.example.clone_tensors()
        if prepared.browser:  # the contention monitor would count the browser as a competing process
            max_duration_s = _MAX_TIMING_FACTOR * self._timing_s
            return prepared.browser.measure_latency(call, self._timing_s, max_duration_s, MIN_CALLS_FOR_P99)
        with self.contention.measure_contention():
            return self._time_single_calls(lambda: call.pass_to(prepared.run))

    def _time_single_calls(self, call: Callable[[], object]) -> Timing:
        """Time individual synchronized calls for about `timing_s`."""
        # The estimate also serves as a warm-up that raises the device's clock frequency.
        estimate = measure_wall_time(call, self.device, self._timing_s / 10, calls_per_round=1)
        calls_in_budget = self._timing_s / estimate.median_s
        calls_for_p99 = min(MIN_CALLS_FOR_P99, _MAX_TIMING_FACTOR * calls_in_budget)
        call_count = min(_MAX_LATENCY_CALLS, int(max(calls_in_budget, calls_for_p99)))
        if call_count <= estimate.call_count:
            return estimate
        return measure_wall_time(call, self.device, calls_per_round=1, rounds=call_count)

    def _measure_throughput(
        self, trial: BackendTrial, prepared: PreparedBackend, batch_size: int
    ) -> list[tuple[float, str]]:
        """Store the throughput at `batch_size` in `trial`.

        Returns:
            The error on that batch and its description, or an empty list at the example's batch size.

        Raises:
            ValueError: The batch size is skipped, for the reason in the message.
        """
        call, errors = self.example.clone_tensors(), []
        if batch_size != (example_size := self.batch_layout.size or 1):
            previous_size = max(trial.throughput, default=None)
            estimated_call_s = batch_size / trial.throughput[previous_size] if previous_size else 0.0
            if not self._has_explicit_sizes and batch_size > example_size and estimated_call_s > _MAX_CALL_S:
                raise ValueError(
                    f"A call would take over {format_duration(_MAX_CALL_S)}. Request it in batch_sizes."
                )
            call, expected = self._get_batch(batch_size)
            error = compute_output_error(call.clone_tensors().pass_to(prepared.run), expected)
            errors.append((error, f"a batch of {batch_size}"))
            prepared.raise_on_fallback()
            call = call.clone_tensors()
        duration_s = self._timing_s / 4
        timing = (
            prepared.browser.measure_latency(call, duration_s, duration_s, 0)
            if prepared.browser
            else measure_wall_time(lambda: call.pass_to(prepared.run), self.device, duration_s)
        )
        trial.throughput[batch_size] = batch_size / timing.median_s
        return errors

    def _get_batch(self, batch_size: int) -> tuple[CallArguments, Any]:
        """Return a batch and its reference output, which is cached on the CPU to save GPU memory."""
        if batch_size not in self._batch_cache:
            try:
                call = self.batch_layout.build_batch(self._batch_sources, batch_size)
                self._batch_cache[batch_size] = (
                    call,
                    map_tensors(torch.Tensor.cpu, self._run_reference(call.clone_tensors())),
                )
            except Exception as error:
                self._batch_cache[batch_size] = f"The model fails at this size. {format_error(error)}"
        if isinstance(batch := self._batch_cache[batch_size], str):
            raise ValueError(batch)
        return batch


def _is_finite(output: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in list_tensors(output) if tensor.layout == torch.strided)
