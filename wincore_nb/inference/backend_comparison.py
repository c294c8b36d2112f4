"""Implements `compare`, which benchmarks each backend and selects the fastest correct one."""

from __future__ import annotations

import gc
import inspect
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn

from wincore_nb._torch import rng_state
from wincore_nb.benchmarking.timer import select_device
from wincore_nb.compile.fronts import unwrap_compiled
from wincore_nb.inference import backend_names, onnx_backends, torch_backends
from wincore_nb.inference.backend import PreparedBackend
from wincore_nb.inference.browser.backends import BrowserBackendFactory
from wincore_nb.inference.browser.web_runtime import resolve_runtime_directory
from wincore_nb.inference.errors import format_error
from wincore_nb.inference.hook_state import save_hook_state
from wincore_nb.inference.inputs import CallArguments, get_signature, list_interpretations
from wincore_nb.inference.onnx_model import OnnxModel
from wincore_nb.inference.results import InferenceComparison, Interrupted
from wincore_nb.inference.trial_runner import BackendTrialRunner
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.results.progress import create_progress_bar

FilePath = str | os.PathLike[str]
_MAX_BATCH_SIZE_COUNT, _MAX_BATCH_SIZE = 32, 2**20


def compare(
    model: nn.Module | FilePath,
    /,
    *inputs: Any,
    backends: str | Iterable[str] | None = None,
    tolerance: float = 0.01,
    batch_sizes: Sequence[int] | None = None,
    batch_dim: int = 0,
    check_on: Sequence[Any] = (),
    onnx: FilePath | None = None,
    web_runtime: FilePath | None = None,
    timing_s: float = 0.5,
    keep: bool = False,
    progress: bool = True,
    **keywords: Any,
) -> InferenceComparison:
    """Benchmark copies of a model on each inference backend, and select the fastest correct one.

    The model, the inputs and the random number generators are not modified.

    Args:
        model: An `nn.Module`, or the path of an ONNX file.
        *inputs: The model's positional arguments, or one tuple or dict of all its arguments.
        backends: Backend names, as an iterable or a comma-separated string. The default is all backends
            for the device. The reference always runs. "browser-wasm" and "browser-webgpu" run only on
            request, in the notebook's page, and cannot win.
        tolerance: The maximum of max |output - reference| / max |reference| for a winner. It applies to
            the example, to inputs generated from it, and to `check_on`.
        batch_sizes: The batch sizes at which to measure throughput, besides the example's. The default
            is 1, 8 and 32, without those that might not fit in memory or are too slow.
        batch_dim: The index of the batch dimension of the inputs.
        check_on: More examples on which a backend must be within `tolerance`.
        onnx: The path of an ONNX file to run instead of an export of `model`.
        web_runtime: The directory of the npm package onnxruntime-web, for the browser backends. The
            default is the directory that `install_web_runtime` fills by default.
        timing_s: The duration of each latency measurement, which uses the example's batch size.
        keep: Whether to keep every backend's callable, and not only the winner's.
        progress: Whether to show a progress bar.
        **keywords: The model's keyword arguments.

    Returns:
        The comparison. Call it with the model's arguments to run the winner.

    Raises:
        TypeError: `model`, `onnx` or `web_runtime` has the wrong type, or a keyword is not a parameter of
            the model.
        ValueError: An option is invalid, the model fails on the example or on `check_on`, or its
            outputs cannot be compared.
        FileNotFoundError: The ONNX file does not exist.
        ImportError: `model` is an ONNX file, and onnxruntime is not installed.
        RuntimeError: The model runs once and then fails.
        Interrupted: The user interrupts the comparison after at least one backend has finished.
    """
    _validate_options(tolerance, batch_sizes, batch_dim, check_on, timing_s)
    model_or_file = _unwrap_model(model) if isinstance(model, nn.Module) else _resolve_file(model, "model")
    file = None if onnx is None else _resolve_file(onnx, "onnx")
    runtime_directory = resolve_runtime_directory(web_runtime)
    signature = get_signature(
        model_or_file.forward if isinstance(model_or_file, nn.Module) else _accept_any_arguments
    )
    calls = _parse_example(model_or_file, signature, inputs, keywords)
    device = _find_device(model_or_file, calls[0])
    names = _resolve_backend_names(backends, model_or_file, file, device)
    with (
        create_progress_bar("Comparing", len(names), "backends", progress) as bar,
        _isolate_global_state(device) as stack,
    ):
        restore_hook_state = (
            save_hook_state(model_or_file) if isinstance(model_or_file, nn.Module) else lambda: None
        )
        stack.callback(restore_hook_state)
        bar.set_postfix_str(names[0])
        example, reference, reference_s = _prepare_reference(model_or_file, calls, device)
        extra_calls = [
            _select_matching_call(example, list_interpretations(signature, (extra,), {}))
            for extra in check_on
        ]
        runner = BackendTrialRunner(
            reference, example, extra_calls, device, batch_dim, batch_sizes, tolerance, timing_s
        )
        backend_factory = _create_backend_factory(model_or_file, file, runtime_directory, runner, stack)
        result = _create_empty_result(model_or_file, runner)
        reference.shared_prepare_s = reference_s
        try:
            for name in names:
                prepare_backend = partial(backend_factory, name) if result.trials else lambda: reference
                trial = runner.run_trial(name, prepare_backend, partial(_show_stage, bar, name))
                if not result.trials and trial.run is None:
                    raise RuntimeError(
                        f"The model succeeded on its first call and failed later. {trial.reason}"
                    )
                result.trials.append(trial)
                result.contention_warning = runner.contention.warning
                restore_hook_state()  # also frees the activations that a hook collected
                _release_losing_backends(result, keep, device)
                bar.update()
        except KeyboardInterrupt:
            if not result.trials:
                raise
            result.not_run = names[len(result.trials) :]
            raise Interrupted(result) from None
    return result


def _create_empty_result(model_or_file: nn.Module | Path, runner: BackendTrialRunner) -> InferenceComparison:
    name = model_or_file.name if isinstance(model_or_file, Path) else type(model_or_file).__name__
    if isinstance(model_or_file, nn.Module) and model_or_file.training:
        runner.notes.append("The model is in training mode. Its copies ran in eval mode.")
    return InferenceComparison(
        sanitize_text(name, 60),
        _get_device_name(runner.device),
        runner.batch_layout.size or 1,
        runner.tolerance,
        runner.batch_sizes,
        trials=[],
        notes=runner.notes,
        repeat_error=runner.repeat_error,
    )


def _show_stage(bar: Any, name: str, stage: str) -> None:
    bar.set_postfix_str(f"{name}: {stage}")


def _accept_any_arguments(*args: Any, **kwargs: Any) -> None:
    """Provide the signature for an ONNX file, which has no `forward`."""


def _validate_options(tolerance: Any, batch_sizes: Any, batch_dim: Any, check_on: Any, timing_s: Any) -> None:
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}, but must be a finite number >= 0, such as 0.01.")
    if not isinstance(timing_s, Real) or not 0 < float(timing_s) < math.inf:
        raise ValueError(f"timing_s is {timing_s!r}, but must be a finite number of seconds > 0.")
    if not isinstance(batch_dim, int) or batch_dim < 0:
        raise ValueError(f"batch_dim is {batch_dim!r}, but must be an int >= 0.")
    if not isinstance(check_on, (list, tuple)):
        raise ValueError(f"check_on is a {type(check_on).__name__}, but must be a list of examples.")
    if batch_sizes is not None and not (
        isinstance(batch_sizes, Sequence)
        and len(batch_sizes) <= _MAX_BATCH_SIZE_COUNT
        and all(isinstance(size, Integral) and 1 <= int(size) <= _MAX_BATCH_SIZE for size in batch_sizes)
    ):
        raise ValueError(
            f"batch_sizes is {sanitize_text(repr(batch_sizes), 60)}, but must be a list of at most "
            f"{_MAX_BATCH_SIZE_COUNT} ints from 1 to {_MAX_BATCH_SIZE:,}."
        )


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Remove compilation, `DataParallel` and `DistributedDataParallel` wrappers."""
    model = unwrap_compiled(model)
    is_parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    return _unwrap_model(model.module) if is_parallel else model


def _resolve_file(path: Any, parameter_name: str) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        expected = "an nn.Module, or the path of an .onnx file" if parameter_name != "onnx" else "a path"
        raise TypeError(f"{parameter_name} is a {type(path).__name__}, but must be {expected}.")
    if not (file := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"File {str(file)!r} does not exist. Pass the path of an .onnx file.")
    return file


def _parse_example(
    model_or_file: nn.Module | Path,
    signature: inspect.Signature,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
) -> list[CallArguments]:
    """Validate the example, and return its possible interpretations, the most likely first."""
    for name in keywords if isinstance(model_or_file, nn.Module) else ():
        if name not in signature.parameters:
            raise TypeError(
                f"{name} is neither an option of compare nor a parameter of the model's forward. If the "
                "model accepts it through **kwargs, pass the inputs as one dict."
            )
    calls = list_interpretations(signature, inputs, keywords)
    if not calls[0].list_tensors():
        raise ValueError("The inputs contain no tensor. Pass an example, as in compare(model, x).")
    return calls if isinstance(model_or_file, nn.Module) else calls[:1]


def _select_matching_call(example: CallArguments, calls: list[CallArguments]) -> CallArguments:
    """Return the first of `calls` with as many positional arguments as `example`, else the first."""
    return next((call for call in calls if len(call.args) == len(example.args)), calls[0])


def _find_device(model_or_file: nn.Module | Path, example: CallArguments) -> torch.device:
    """Return the device of the weights, or of the inputs if there are no weights."""
    weights = (
        [*model_or_file.parameters(), *model_or_file.buffers()]
        if isinstance(model_or_file, nn.Module)
        else []
    )
    devices = {tensor.device for tensor in weights or example.list_tensors()}
    if len(accelerators := sorted(map(str, devices - {torch.device("cpu")}))) > 1 or accelerators == ["meta"]:
        raise ValueError(
            f"The model is on {' and '.join(accelerators)}, but must have its weights on one device."
        )
    return torch.device(accelerators[0] if accelerators else "cpu")


def _get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"


def _resolve_backend_names(
    backends: str | Iterable[str] | None,
    model_or_file: nn.Module | Path,
    file: Path | None,
    device: torch.device,
) -> list[str]:
    """Return the backends to run, starting with the reference, with "onnx" and "browser" expanded."""
    is_file = isinstance(model_or_file, Path)
    default = ["onnx"] if is_file else backend_names.get_default_names(device)
    names = default if backends is None else backend_names.parse_backend_names(backends)
    onnx_names = [name for name in names if name.startswith(("onnx", "browser"))]
    if is_file and (file or onnx_names != names):
        raise ValueError(
            "model is an ONNX file, which runs only in ONNX Runtime. To include torch backends, pass "
            "the nn.Module as model and the file as onnx=FILE."
        )
    names += ["onnx"] if file and not onnx_names else []
    expanded = (member for name in names for member in _expand_group(name, device))
    return list(dict.fromkeys(["reference" if is_file else "eager", *expanded]))


def _expand_group(name: str, device: torch.device) -> Sequence[str]:
    if name == "onnx":
        return onnx_backends.list_provider_backends(device)
    return backend_names.BROWSER_NAMES if name == "browser" else [name]


def _prepare_reference(
    model_or_file: nn.Module | Path, calls: list[CallArguments], device: torch.device
) -> tuple[CallArguments, PreparedBackend, float]:
    """Prepare the reference backend with the first of `calls` that it accepts.

    Returns:
        That call, the backend, and the preparation time in seconds.
    """
    errors = []
    for call in calls:
        started_s, example = perf_counter(), call.clone_tensors()
        try:
            if isinstance(model_or_file, Path):
                prepared = onnx_backends.prepare_file_reference(model_or_file, example, device)
            else:
                prepared = torch_backends.prepare_backend("eager", model_or_file, example, None, device)
        except ImportError:
            raise
        except Exception as error:  # the model may raise anything
            errors.append(error)
        else:
            return example, prepared, perf_counter() - started_s
    if isinstance(model_or_file, Path):
        raise ValueError(str(errors[0])) from errors[0]
    raise ValueError(
        f"A copy of the model does not run on the example. {format_error(errors[0])}"
    ) from errors[0]


def _create_backend_factory(
    model_or_file: nn.Module | Path,
    file: Path | None,
    runtime_directory: Path,
    runner: BackendTrialRunner,
    stack: ExitStack,
) -> Callable[[str], PreparedBackend]:
    """Return a function that prepares a backend by name. `stack` releases the export and the page on exit."""
    model, file = (None, model_or_file) if isinstance(model_or_file, Path) else (model_or_file, file)
    onnx_model = stack.enter_context(OnnxModel(model, file, runner))
    browser_factory = stack.enter_context(
        BrowserBackendFactory(onnx_model, runner.example, runtime_directory)
    )

    def prepare_backend(name: str) -> PreparedBackend:
        if name in backend_names.BROWSER_NAMES:
            return browser_factory.prepare_backend(name)
        if model is None or name.startswith("onnx"):
            return onnx_backends.prepare_backend(name, onnx_model, runner.example, runner.device)
        return torch_backends.prepare_backend(name, model, runner.example, runner.output, runner.device)

    return prepare_backend


def _release_losing_backends(result: InferenceComparison, keep: bool, device: torch.device) -> None:
    """Free every copy of the model except the winner's, unless `keep` is set."""
    winner = result.winner
    for trial in result.trials:
        trial.run = trial.run if keep or trial is winner else None
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()  # CUDA graph pools and ONNX Runtime cannot reuse torch's cached blocks


@contextmanager
def _isolate_global_state(device: torch.device) -> Iterator[ExitStack]:
    """Select `device`, disable gradients, logging and warnings, and restore the RNG state on exit."""
    with ExitStack() as stack:
        stack.enter_context(select_device(device))
        stack.enter_context(rng_state.preserve_rng_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield stack
