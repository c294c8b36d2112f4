"""The entry points, which validate arguments and run a search for speed or memory in isolation."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from wincore_nb._torch.mutable_state_walker import MutableStateWalker, expand_extra_roots
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.diagnostics import Run
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.experiment.isolation import release_trial_memory
from wincore_nb.experiment.session import open_experiment
from wincore_nb.experiment.write_scope import WriteBlockedError
from wincore_nb.memory.oom_snapshot import is_out_of_memory_error
from wincore_nb.results.formatting import format_duration, format_list, sanitize_text
from wincore_nb.results.progress import create_progress_bar
from wincore_nb.tune.candidates import CANDIDATE_GENERATORS
from wincore_nb.tune.deadline import DeadlineExceeded, SearchDeadline
from wincore_nb.tune.errors import BaselineOutOfMemoryError, TuneError
from wincore_nb.tune.loop_formatter import LoopFormatter
from wincore_nb.tune.memory.memory_changes import MEMORY_KINDS
from wincore_nb.tune.memory.session import fit_training, parse_max_memory
from wincore_nb.tune.memory.step_loop import create_step_formatter, create_step_loop
from wincore_nb.tune.recipe_formatter import StepFormatter
from wincore_nb.tune.recompile_limit import extend_recompile_limit
from wincore_nb.tune.report import TuneReport
from wincore_nb.tune.speed_search import search_for_speed
from wincore_nb.tune.step_function_loop import StepFunctionLoop
from wincore_nb.tune.suspended_loop import SuspendedLoop
from wincore_nb.tune.variable_names import find_expressions

_INTERRUPT_TIMEOUT_S = 1.0
_BASELINE_STEP_COUNT, _MIN_SEARCH_STEP_COUNT = 16, 80


def search(
    step: Callable[..., Any],
    model: nn.Module,
    loader: Iterable[Any],
    budget_s: float = 60.0,
    *,
    max_memory: int | str | None = None,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    run: Run | None = None,
    also: Iterable[Any] = (),
    progress: bool = True,
    variables: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
) -> TuneReport:
    """Benchmark common optimizations on a training step, and report the fastest correct combination.

    The model, optimizers, loader and RNG states are restored afterwards, and files are not modified.

    Args:
        step: A function that trains `model` on one batch, as `step(batch)`, `step(*batch)` or
            `step(**batch)`. If it returns the loss, the loss drift is checked too.
        model: The model that `step` trains.
        loader: A DataLoader, or another source of batches that can be iterated repeatedly.
        budget_s: The time limit of the search.
        max_memory: A limit on the tensors of a step, such as "8GiB" or a number of bytes. With it, or if the
            step runs out of memory, the result is a `MemoryFitReport` with the fastest recipe that fits.
        only: The kinds of change to try, or None for all.
        skip: The kinds of change to exclude.
        run: The run whose bottleneck verdict orders the trials. The default is the last watched run,
            unless an initial timing is input-bound.
        also: Additional objects to restore, which `step` reaches only through a library's object.
        progress: Whether to show a progress bar.
        variables: The namespace whose names the generated code uses. The default is the caller's.
        names: Expressions to use in the code for "model" or "loader", overriding `variables`.

    Returns:
        The trials, and the code of the best combination.

    Raises:
        TuneError: An argument is invalid, `step` does not train `model`, its state cannot be saved, it
            writes a file in a way that cannot be redirected, it or `loader` modifies arrays that are
            too large to restore, it runs out of memory even on one sample, or `budget_s` is too small.
    """
    __tracebackhide__ = True
    kinds, also = _select_kinds(only, skip), list(also)
    _validate_arguments(step, model, loader, budget_s)
    if variables is None:
        variables = {**sys._getframe(1).f_globals, **sys._getframe(1).f_locals}
    if max_memory is None:
        with suppress(BaselineOutOfMemoryError):
            return _search_step(step, model, loader, budget_s, kinds, run, also, progress, variables, names)
    train_fn, max_bytes = create_step_loop(step, loader), parse_max_memory(max_memory)
    create_formatter = partial(create_step_formatter, model, variables, names or {})
    with _open_search(budget_s, progress) as (deadline, report_status), extend_recompile_limit():
        return fit_training(train_fn, also, kinds, max_bytes, deadline, report_status, create_formatter)


def _search_step(
    step: Callable[..., Any],
    model: nn.Module,
    loader: Iterable[Any],
    budget_s: float,
    kinds: Collection[str],
    run: Run | None,
    also: Iterable[Any],
    progress: bool,
    variables: Mapping[str, Any],
    names: Mapping[str, str] | None,
) -> TuneReport:
    __tracebackhide__ = True
    with _open_search(budget_s, progress) as (deadline, report_status):
        loop = StepFunctionLoop(step, model, loader, also)
        with loop.isolate_side_effects():
            loop.inspect_behavior(deadline)
            loop.restore_state()
            formatter = StepFormatter(loop.get_objects_by_role(), variables, names or {})
            notes = _describe_unrestored_objects(loop.walker, variables)
            report = search_for_speed(loop, formatter, deadline, kinds, run, report_status)
    return replace(report, seconds=deadline.get_elapsed_s(), notes=[*report.notes, *notes])


def tune_training(
    train_fn: Callable[[], object],
    budget_s: float = 60.0,
    *,
    max_memory: int | str | None = None,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    run: Run | None = None,
    also: Iterable[Any] = (),
    progress: bool = True,
) -> TuneReport:
    """Benchmark common optimizations on an unedited training loop, and report the fastest correct ones.

    The loop runs one step at a time. Its state is restored afterwards, and files are not modified.

    Args:
        train_fn: A function with no arguments that contains the whole loop, or calls a Hugging Face or
            Lightning `Trainer`. It may build its own model, optimizer and loader.
        budget_s: The time limit of the search.
        max_memory: A limit on the tensors of a step, such as "8GiB" or a number of bytes. With it, or if the
            step runs out of memory, the result is a `MemoryFitReport` with the fastest recipe that fits.
        only: The kinds of change to try, or None for all.
        skip: The kinds of change to exclude.
        run: The run whose bottleneck verdict orders the trials, as in `search`.
        also: Additional objects to restore, which `train_fn` reaches only through a library's object.
        progress: Whether to show a progress bar.

    Returns:
        The trials, and the code of the best combination, with comments that say where it goes.

    Raises:
        TuneError: An argument is invalid, `train_fn` takes fewer than four steps, it runs out of memory even
            on one sample, it has a side effect that cannot be contained, or `budget_s` is too small.
    """
    __tracebackhide__ = True
    kinds, also = _select_kinds(only, skip), list(also)
    _validate_budget(budget_s)
    if not callable(train_fn) or isinstance(train_fn, nn.Module):
        raise TuneError(
            f"train_fn must be a function that runs the training loop, got {type(train_fn).__name__}."
        )
    if max_memory is None:
        with suppress(BaselineOutOfMemoryError):
            return _search_loop(train_fn, budget_s, kinds, run, also, progress)
    max_bytes = parse_max_memory(max_memory)
    with _open_search(budget_s, progress) as (deadline, report_status), extend_recompile_limit():
        return fit_training(train_fn, also, kinds, max_bytes, deadline, report_status)


def _search_loop(
    train_fn: Callable[[], object],
    budget_s: float,
    kinds: Collection[str],
    run: Run | None,
    also: Iterable[Any],
    progress: bool,
) -> TuneReport:
    __tracebackhide__ = True
    with (
        _open_search(budget_s, progress) as (deadline, report_status),
        extend_recompile_limit(),
        open_experiment(train_fn, also, deadline.check_interrupt) as driver,
    ):
        loop = SuspendedLoop(driver)
        loop.inspect_behavior(deadline)
        _require_time_for_baseline(loop.min_step_s, deadline)
        formatter = LoopFormatter(loop.get_objects_by_role(), driver.list_frames(), loop.framework)
        report = search_for_speed(loop, formatter, deadline, kinds, run, report_status)
    walker = MutableStateWalker().visit_roots([train_fn, *expand_extra_roots(also)])
    notes = _describe_unrestored_objects(walker, getattr(train_fn, "__globals__", {}))
    return replace(report, seconds=deadline.get_elapsed_s(), notes=[*report.notes, *notes])


def _require_time_for_baseline(step_s: float, deadline: SearchDeadline) -> None:
    """Raise TuneError now if steps of `step_s` would use up the budget before the first trial."""
    if _BASELINE_STEP_COUNT * step_s > deadline.get_remaining_s():
        needed_s = 10 * math.ceil((deadline.get_elapsed_s() + _MIN_SEARCH_STEP_COUNT * step_s) / 10)
        raise TuneError(
            f"A step takes {format_duration(step_s)}, so the budget of {format_duration(deadline.budget_s)} "
            f"leaves no time for a trial. Pass --budget {needed_s} or more (budget_s in Python)."
        )


@contextmanager
def _open_search(budget_s: float, progress: bool) -> Iterator[tuple[SearchDeadline, Callable[[str], object]]]:
    """Yield the deadline and a function that shows a status, and convert the block's errors to TuneError."""
    __tracebackhide__ = True
    # Defer KeyboardInterrupt to the end of a step, so that it cannot leave a flag or patch partly applied.
    with (
        defer_interrupts(_INTERRUPT_TIMEOUT_S) as deliver_interrupt,
        create_progress_bar("Tuning", budget_s, "s", progress) as bar,
        release_trial_memory(),
    ):
        deadline = SearchDeadline(
            budget_s, lambda elapsed_s: bar.update(min(elapsed_s, budget_s) - bar.n), deliver_interrupt
        )
        try:
            yield deadline, bar.set_postfix_str
        except DeadlineExceeded:
            raise TuneError(
                f"The budget of {format_duration(budget_s)} ran out before the unmodified step was timed, "
                "which takes about 20 calls. Pass a larger budget."
            ) from None
        except WriteBlockedError as error:
            raise TuneError(
                f"The step or loader has a side effect, such as saving a file, that trials must not have. "
                f"{error.get_reason()}. Move that call into the loop."
            ) from None
        except ExperimentError as error:
            raise TuneError(str(error)) from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory_error(error):
                raise
            traceback.clear_frames(error.__traceback__)
            # The rest of the GPU's message lists the allocator's statistics.
            cause = sanitize_text(str(error).partition(". GPU ")[0] or type(error).__name__, 250)
            raise BaselineOutOfMemoryError(
                f"The code runs out of memory ({cause}), even on one sample. Load the model in 16 bits or "
                "quantized, keep the dataset in RAM, and free what %vram lists."
            ) from None


def _describe_unrestored_objects(walker: MutableStateWalker, variables: Mapping[str, Any]) -> list[str]:
    """Return a note that names the objects which `walker` could not traverse, if there are any."""
    unrestored = [each for each in walker.unrestorable_objects if not walker.has_visited_attributes(each)]
    if names := find_expressions(unrestored, variables):
        return [f"Trials may have changed the {format_list('object', names)}, which could not be restored."]
    return []


def _select_kinds(only: Collection[str] | None, skip: Collection[str]) -> set[str]:
    known = [*CANDIDATE_GENERATORS, *MEMORY_KINDS]
    included, excluded = (
        [each] if isinstance(each, str) else each for each in (known if only is None else only, skip)
    )
    for kind in (*included, *excluded):
        if kind not in known:
            raise TuneError(
                f"Unknown kind of change {kind!r} in only or skip. Choose from {', '.join(known)}."
            )
    return set(included) - set(excluded)


def _validate_budget(budget_s: float) -> None:
    if not 0 < budget_s < math.inf:
        raise TuneError(f"budget_s must be a finite number of seconds above 0, got {budget_s}.")


def _validate_arguments(step: object, model: object, loader: object, budget_s: float) -> None:
    order_hint = "Pass step, model and loader, in that order."
    if not callable(step) or step is model:
        raise TuneError(f"step must be a function of a batch, got {type(step).__name__}. {order_hint}")
    if not isinstance(model, nn.Module):
        raise TuneError(f"model must be an nn.Module, got {type(model).__name__}. {order_hint}")
    if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
        raise TuneError(
            f"loader must support repeated iteration, got {type(loader).__name__}. "
            "Pass a DataLoader or a list."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise TuneError("model has no parameter with requires_grad=True. Unfreeze the ones to train.")
    _validate_budget(budget_s)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TuneError(
            "model must not be a DistributedDataParallel: ranks would try different changes and deadlock. "
            "Tune the unwrapped model in one process."
        )
