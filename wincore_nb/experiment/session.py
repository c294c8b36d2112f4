"""Opens an experiment on an unedited training function."""

from __future__ import annotations

import io
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from types import FunctionType
from typing import Any

from wincore_nb._torch.mutable_state_walker import MutableStateWalker, expand_extra_roots
from wincore_nb._torch.patches import Patches
from wincore_nb.experiment.array_guard import ArrayWriteError, block_array_writes
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.experiment.hidden_models import HiddenModelSaver
from wincore_nb.experiment.isolation import isolate_side_effects, release_trial_memory
from wincore_nb.experiment.loop_driver import LoopDriver
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.experiment.write_guard import WriteGuard
from wincore_nb.experiment.write_scope import WriteBlockedError


@contextmanager
def open_experiment(
    train_fn: Callable[[], object], also: Iterable[Any] = (), on_progress: Callable[[], object] = lambda: None
) -> Iterator[LoopDriver]:
    """Yield a driver for the loop in `train_fn`, and undo the loop's effects when the block exits.

    Args:
        train_fn: A function with no arguments that contains the whole loop. It may build its own model.
        also: Additional objects to restore, which `train_fn` reaches only through a library's object.
        on_progress: Called inside the loop at each fetch, backward pass and step. It may raise, which
            ends the loop.

    Raises:
        ExperimentError: The state cannot be saved, or the loop has a side effect that cannot be contained.
    """
    __tracebackhide__ = True
    walker = MutableStateWalker().visit_roots([train_fn, *expand_extra_roots(also)])
    try:
        with (
            _remove_new_globals(train_fn),
            open_driver(partial(LoopDriver, train_fn, on_progress=on_progress), walker) as driver,
        ):
            yield driver
    except WriteBlockedError as error:
        raise ExperimentError(
            f"{error.get_reason()}, so it was blocked. Move it out of the training code, or skip it for now."
        ) from None


@contextmanager
def open_driver[Driver: LoopDriver](
    create_driver: Callable[[StateSnapshot, WriteGuard], Driver], walker: MutableStateWalker
) -> Iterator[Driver]:
    """Save the objects of `walker`, yield a driver in isolation, and undo its effects when the block exits.

    Raises:
        ExperimentError: The state cannot be saved, or the loop modifies an array that is too large to save.
        WriteBlockedError: The loop has a side effect that cannot be contained.
    """
    __tracebackhide__ = True
    snapshot, patches = StateSnapshot(backs_up_large_data=True), Patches()
    snapshot.save_state(walker.visit_roots(_list_accelerate_states()))
    with release_trial_memory(), redirect_stderr(io.StringIO()), isolate_side_effects(snapshot) as guard:
        driver = create_driver(snapshot, guard)
        driver.before_module_call = HiddenModelSaver(walker, snapshot).save_module
        try:
            patches.add_undo_callback(partial(_restore_environment, dict(os.environ)))
            driver.install(patches)
            if snapshot.protected_arrays:
                _reject_array_writes(driver, snapshot)
            yield driver
        finally:
            try:
                driver.stop()
            finally:
                patches.undo()


@contextmanager
def _remove_new_globals(train_fn: Callable[[], object]) -> Iterator[None]:
    """Delete the variables that a cell defines without naming them, as `%run` and `import *` do."""
    is_cell = isinstance(train_fn, FunctionType) and train_fn.__code__.co_name == "<module>"
    namespace = train_fn.__globals__ if is_cell else {}
    names = set(namespace)
    try:
        yield
    finally:
        for name in namespace.keys() - names:
            if not name.startswith("_"):
                del namespace[name]


def _reject_array_writes(driver: LoopDriver, snapshot: StateSnapshot) -> None:
    """Run the first steps with writes to the dataset arrays that `snapshot` could not copy blocked.

    Raises:
        ExperimentError: The loop attempted such a write.
    """
    try:
        with block_array_writes(snapshot.protected_arrays):
            try:
                driver.start()
            finally:
                driver.stop()
    except ArrayWriteError as error:
        raise ExperimentError(
            f"The loader or step modifies dataset arrays in place ({error}), and they are too large "
            "or too many to keep in RAM. The write was blocked. Copy each sample before modifying it, "
            "or pass the array in `also` to have it restored."
        ) from error
    except Exception as error:
        # The code may need writable arrays. If the error is its own, the next start raises it.
        traceback.clear_frames(error.__traceback__)
    snapshot.restore_state()


def _list_accelerate_states() -> list[Any]:
    """Return the process-wide settings of Accelerate, which refuses a second, different configuration."""
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState") if module else ()
    return [getattr(module, name)._shared_state for name in names]


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in saved.items() if os.environ.get(name) != value})
