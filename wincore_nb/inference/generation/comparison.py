"""Implements `compare_generation`, which benchmarks each backend and selects the fastest correct one."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from time import perf_counter
from typing import Any

import torch

from wincore_nb._torch import rng_state
from wincore_nb._utils.install_commands import format_pip_command, get_triton_requirement
from wincore_nb.benchmarking.contention import ContentionMonitor
from wincore_nb.inference.errors import BackendError, format_single_line
from wincore_nb.inference.generation.backends import (
    BASELINE,
    CONTINUOUS,
    FIXED_BATCHES,
    RUNNER_FACTORIES,
    BackendContext,
    resolve_backend_names,
)
from wincore_nb.inference.generation.generator import TokenGenerator
from wincore_nb.inference.generation.models import suppress_transformers_output, validate_causal_model
from wincore_nb.inference.generation.results import GenerationComparison, select_winning_trial
from wincore_nb.inference.generation.trial_runner import GenerationTrial, GenerationTrialRunner
from wincore_nb.inference.generation.validation import validate_int
from wincore_nb.inference.generation.workload import (
    MAX_NEW_TOKENS,
    SAMPLING_SETTINGS,
    Workload,
    merge_settings,
    read_prompts,
)
from wincore_nb.inference.results import Interrupted
from wincore_nb.results.formatting import format_dtype
from wincore_nb.results.progress import create_progress_bar

_MAX_REQUESTS = 100_000


def compare_generation(
    model: Any,
    prompts: Any,
    *,
    new_tokens: int = 64,
    backends: str | Sequence[str] | None = None,
    draft: Any = None,
    tokenizer: Any = None,
    generation_config: Any = None,
    tolerance: float = 0.0,
    requests: int | None = None,
    slots: int | None = None,
    repeats: int = 5,
    progress: bool = True,
    **settings: Any,
) -> GenerationComparison:
    """Benchmark each generation backend on one batch of prompts, and select the fastest correct one.

    The model, its configs and the random number generators are not modified.

    Args:
        model: A transformers causal language model.
        prompts: Token ids, a tokenizer's output, or text.
        new_tokens: The number of tokens that every backend generates, ignoring the EOS token.
        backends: Backend names, as a sequence or a comma-separated string. The default is all backends.
            The baseline always runs.
        draft: A smaller model with the same tokenizer, for speculative decoding.
        tokenizer: The tokenizer, required if `prompts` are text.
        generation_config: A `GenerationConfig` that overrides the model's.
        tolerance: How far the baseline's logit for a greedily generated token may be below its maximum
            logit. Differences due to rounding are always accepted.
        requests: The queue length for continuous batching. The default is three per slot.
        slots: The number of queued requests that run concurrently. The default is the number of
            prompts, and at least 4.
        repeats: The number of timed runs per backend.
        progress: Whether to show a progress bar.
        **settings: Fields of `GenerationConfig`, such as `temperature`, which override
            `generation_config`.

    Returns:
        The comparison. Call it with prompts to generate with the winner.

    Raises:
        ValueError: A model, the prompts, an option or a setting is invalid.
        ImportError: transformers is missing or too old.
        Interrupted: The user interrupts the comparison after at least one backend has finished.
    """
    model = validate_causal_model(model, "model")
    draft = None if draft is None else _validate_draft(model, validate_causal_model(draft, "draft"))
    names = resolve_backend_names(backends, model)
    repeats = validate_int("repeats", repeats, 1, 1000)
    if not isinstance(tolerance, (int, float)) or not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance!r}, but must be a logit difference >= 0.")
    with suppress_transformers_output():
        config = merge_settings(model, generation_config, settings)
    new_tokens = validate_int("new_tokens", new_tokens, 2, MAX_NEW_TOKENS)
    batch = Workload.from_prompts(read_prompts(prompts, config, tokenizer), new_tokens)
    batch.validate_for_model(model)
    slots = validate_int("slots", max(4, batch.slots) if slots is None else slots, 1, _MAX_REQUESTS)
    queue = batch.build_queue(
        validate_int("requests", 3 * slots if requests is None else requests, 1, _MAX_REQUESTS), slots
    )

    context = BackendContext(model, draft, is_explicit=backends is not None)
    contention = ContentionMonitor(model.device)
    trial_runners = [
        GenerationTrialRunner(workload, config, repeats, tolerance, contention, workload is queue)
        for workload in (batch, queue)
    ]
    plan = [(name, trial_runners[0]) for name in names if name != CONTINUOUS]
    plan += [(FIXED_BATCHES, trial_runners[1]), (CONTINUOUS, trial_runners[1])] if CONTINUOUS in names else []
    generators = {
        name: TokenGenerator(
            partial(RUNNER_FACTORIES[BASELINE if name == FIXED_BATCHES else name], context),
            config,
            new_tokens,
            tokenizer,
            slots if trial_runner.queued else None,
        )
        for name, trial_runner in plan
    }
    trials: list[GenerationTrial] = []
    build_result = partial(
        GenerationComparison, _format_title(model), _format_sampling(config), batch, queue, trials, generators
    )
    try:
        with (
            suppress_transformers_output(),
            rng_state.preserve_rng_state(),
            create_progress_bar("Generating", len(plan), "backends", progress) as bar,
        ):
            for name, trial_runner in plan:
                bar.set_postfix_str(name)
                trials.append(
                    _try_backend(name, trial_runner, generators[name], partial(bar.update, 1 / (repeats + 4)))
                )
                _close_losing_generators(select_winning_trial(trials).backend, generators)
                bar.n = len(trials)
            _confirm_winner(trials, trial_runners[0], generators, bar.refresh)
    except KeyboardInterrupt:
        _close_losing_generators("", generators)
        if not trials:
            raise
        raise Interrupted(build_result(contention.warning, interrupted=True)) from None
    return build_result(contention.warning)


def _try_backend(
    name: str,
    trial_runner: GenerationTrialRunner,
    generator: TokenGenerator,
    report_progress: Callable[[], object],
) -> GenerationTrial:
    """Run one trial. An exception is recorded as the trial's `fault`, except for the baseline."""
    try:
        started_s = perf_counter()
        runner = generator.get_runner()
        return trial_runner.run_trial(name, runner, perf_counter() - started_s, report_progress)
    except Exception as error:  # a backend may raise anything, and the others must still run
        if name == BASELINE:
            raise
        return GenerationTrial(name, trial_runner.queued, _format_failure(error))
    finally:
        if generator.runner:
            generator.runner.close()


def _confirm_winner(
    trials: list[GenerationTrial],
    trial_runner: GenerationTrialRunner,
    generators: dict[str, TokenGenerator],
    report_progress: Callable[[], object],
) -> None:
    """Time the winner and the baseline again, and replace their entries in `trials`.

    The minimum of many noisy timings is biased, so the first measurement overstates the winner's speed.
    """
    winner = select_winning_trial(trials)
    if not (winner_index := trials.index(winner)):
        return
    pair = trials[0], winner
    with ExitStack() as stack:
        try:
            runners = [stack.enter_context(closing(generators[trial.backend].get_runner())) for trial in pair]
            trials[0], trials[winner_index] = trial_runner.retime_interleaved(pair, runners, report_progress)
        except Exception as error:  # recorded as in `_try_backend`
            trials[winner_index] = GenerationTrial(winner.backend, fault=_format_failure(error))
    _close_losing_generators(select_winning_trial(trials).backend, generators)


def _format_failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "out of GPU memory"
    if "No available kernel" in str(error) or "No viable backend" in str(error):
        return "torch has no such kernel for this device, dtype and mask"
    if type(getattr(error, "inner_exception", error)).__name__ == "TritonMissing":
        return "requires Triton: " + format_pip_command(
            f"install {get_triton_requirement(torch.__version__, sys.platform == 'win32')}"
        )
    if isinstance(error, ImportError):
        return str(error)
    return (
        format_single_line(error)
        if isinstance(error, BackendError)
        else f"{type(error).__name__}: {format_single_line(error)}"
    )


def _close_losing_generators(winner: str, generators: dict[str, TokenGenerator]) -> None:
    """Free the caches, graphs and quantized weights of all backends except `winner`."""
    losers = [generator for name, generator in generators.items() if name != winner and generator.runner]
    on_gpu = any(loser.runner and loser.runner.model.device.type == "cuda" for loser in losers)
    for loser in losers:
        loser.close()
    if on_gpu:
        gc.collect()


def _validate_draft(model: Any, draft: Any) -> Any:
    vocab_sizes = [candidate.config.get_text_config(decoder=True).vocab_size for candidate in (draft, model)]
    if vocab_sizes[0] != vocab_sizes[1]:
        raise ValueError(
            f"draft has a vocabulary of {vocab_sizes[0]:,} tokens, but model has {vocab_sizes[1]:,}. Pass a "
            "draft with the same tokenizer."
        )
    return draft


def _format_title(model: Any) -> str:
    devices = dict.fromkeys(weight.device for weight in model.parameters() if not weight.is_meta)
    names = [
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type for device in devices
    ]
    dtype = format_dtype(model.dtype)
    return f"{type(model).__name__} in {dtype} on {' and '.join(names).replace('cpu', 'the CPU')}"


def _format_sampling(config: Any) -> str:
    """Return "greedy", or "sampling" followed by the settings that have an effect."""
    values = {name: getattr(config, name) for name in SAMPLING_SETTINGS}
    active = [f"{name} {value}" for name, value in values.items() if value and (value != 1 or "k" in name)]
    return ", ".join(["sampling", *active]) if config.do_sample else "greedy"
