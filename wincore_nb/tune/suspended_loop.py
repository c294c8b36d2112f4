"""An unedited training loop, which a `LoopDriver` runs one optimizer update at a time."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import astuple
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from wincore_nb._torch.mutable_state_walker import find_optimization_objects
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.experiment.errors import LoopFinishedError
from wincore_nb.experiment.loop_driver import LoopDriver
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.experiment.write_scope import WriteBlockedError
from wincore_nb.memory.oom_snapshot import is_out_of_memory_error
from wincore_nb.tune import batches
from wincore_nb.tune.changes import list_outermost_models
from wincore_nb.tune.dataset_writes import may_loop_modify_dataset
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.frameworks import Framework, detect_framework, find_framework_obstacle
from wincore_nb.tune.recipe import RecipeChange
from wincore_nb.tune.step_inspection import inspect_step
from wincore_nb.tune.training_loop import TrainingLoop
from wincore_nb.tune.update_error import Drift, UpdateSample, disable_dropout, sample_update

_MIN_TRIAL_STEPS = 2  # one to warm up and one to measure, after the two that `LoopDriver.start` runs
_MAX_REPEAT_DRIFT = 0.02  # between two identical steps, from nondeterministic kernels
_MAX_UPDATE_ATTEMPTS = 3
_CHANGE_FAILURE_STEPS = 4
_LOADER_WRAPPER_PACKAGES = ("lightning.fabric.", "lightning_fabric.", "accelerate.")


class SuspendedLoop(TrainingLoop):
    """Adapts a `LoopDriver` to the search. Call `inspect_behavior` first.

    Trials begin from the state after the second step. A loop that has ended or failed starts again from its
    first line, which may replace `models`, `weights`, `loader` and the optimizers.

    Attributes:
        framework: The framework that runs the loop, if any.
        min_step_s: The duration of the fastest step that `inspect_behavior` ran.
    """

    def __init__(self, driver: LoopDriver) -> None:
        super().__init__([], None)
        self.framework: Framework | None = None
        self.min_step_s = math.inf
        self._driver = driver
        self._snapshot: StateSnapshot | None = None  # None unless the loop is suspended at a step boundary
        self._step_count, self._max_step_count = 0, math.inf  # after each start
        self._restored_count = 0  # `_step_count` at the last `restore_state`
        self._is_fed = True  # whether substituting the batches of one DataLoader determines a step's data
        self._is_repeatable = True  # whether restoring the snapshot reproduces a step
        self._has_scaled_step = False  # `_is_in_scaled_step()` when the snapshot was saved
        self._loss_count = self._last_loss_count = 0

    def inspect_behavior(self, deadline: SearchDeadline) -> None:
        """Start the loop, and detect its loader, its precision, and whether a restored step repeats."""
        __tracebackhide__ = True
        driver = self._driver
        self._start_loop()
        self.framework = detect_framework(driver.list_frames())
        # With two training loaders, as in `zip(first, second)`, the feed alternates between them.
        self._run_timed_step(deadline)
        self._is_fed = bool(driver.first_steps[1].batch_count) and driver.feed.loader is self.loader
        if not self._is_fed or self._restarts_loader_at_each_step():
            self._is_fed, self.loader = False, None
        with self._inspect_loading(deadline) if self._is_fed else nullcontext():
            optimizers = self.inspection.optimizers
            self.inspection = inspect_step(lambda: self._run_timed_step(deadline))
            self.inspection.optimizers = optimizers
        if (loader := batches.get_data_loader(self.loader)) is not None:
            self.step_mutates_dataset |= may_loop_modify_dataset(driver.list_frames(), loader)
        self._is_repeatable = self._is_fed and self._has_repeatable_update()
        if self._is_fed:
            self._detect_batch_mutation()
        self.restore_state()

    def _restarts_loader_at_each_step(self) -> bool:
        """Return whether each step calls `next(iter(loader))`, whose cost substituted batches would hide."""
        has_long_epochs = (batches.get_length(self.loader) or math.inf) > self.batches_per_call
        return has_long_epochs and self._driver.feed.epoch_count >= self._step_count + 1

    def _run_timed_step(self, deadline: SearchDeadline) -> None:
        __tracebackhide__ = True
        start_s = deadline.get_elapsed_s()
        self._run_driver_step()
        self.min_step_s = min(self.min_step_s, deadline.get_elapsed_s() - start_s)

    def _detect_batch_mutation(self) -> None:
        """Stop copying each batch, which would be timed, if the loop leaves it unchanged."""
        self.restore_state()
        batch, is_modified = batches.copy_and_track_batch(self.batches[0])
        source = chain([batch], map(batches.copy_batch, repeat(self.batches[0])))
        with suppress(LoopFinishedError):
            for _ in range(_MIN_TRIAL_STEPS):  # the statements after `optimizer.step()` run in the next step
                self._run_driver_step(source)
            self._mutates_batches = is_modified()

    def _has_repeatable_update(self) -> bool:
        """Return whether two restored steps agree. A local counter may set the learning rate, for example."""

        def sample_baseline() -> UpdateSample:
            self.prepare_update()
            self.restore_state()
            with disable_dropout(models := nn.ModuleList(self.models)):
                source = repeat(self.batches[0])
                return sample_update(
                    lambda: self.run_step(source), models, self.weights, self.inspection.optimizers
                )

        try:
            samples = [self.sample_complete_update(sample_baseline) for _ in range(2)]
        except LoopFinishedError:
            return False
        return all((drift or 0) <= _MAX_REPEAT_DRIFT for drift in astuple(Drift.from_samples(*samples)))

    def _start_loop(self) -> None:
        """Run the loop from its first line to the end of its second step, and save its state there."""
        __tracebackhide__ = True
        driver = self._driver
        driver.stop()
        # Free a model that the loop built, before it builds another.
        self._snapshot, self._one_cycle_schedulers = None, []
        self.models, self.weights, self.inspection.optimizers = [], [], []
        driver.models, driver.optimizers = [], []
        if torch.cuda.is_initialized():
            gc.collect()
        driver.start()
        self.models = list_outermost_models(driver.models)
        self.inspection.optimizers = list(driver.optimizers)
        self.loader = driver.feed.loader if self._is_fed else None
        self._collect_weights()
        if not self.weights:
            raise TuneError("The loop calls no nn.Module and no optimizer, so there is nothing to tune.")
        self.batches_per_call = max(1, driver.first_steps[1].batch_count)
        self._loss_count = max(len(step.losses) for step in driver.first_steps)
        if not self.batches:  # without a loader, only their shapes are used
            self.batches = [
                [
                    each.detach()
                    for call in step.model_calls
                    for each in list_tensors([call.args, call.kwargs])
                ]
                for step in driver.first_steps
            ]
        for step in driver.first_steps:
            step.model_calls.clear()  # their outputs would count toward the peak memory
        if any("max_lr" in group for each in driver.optimizers for group in each.param_groups):
            instances = find_optimization_objects(nn.ParameterList(self.weights))
            self._one_cycle_schedulers = [each for each in instances if isinstance(each, OneCycleLR)]
        self._snapshot, self._step_count = driver.save_state(), 0
        self._has_scaled_step = self._is_in_scaled_step()

    def _is_in_scaled_step(self) -> bool:
        """Return whether the loop is suspended in a `GradScaler.step` that lets a fused optimizer unscale."""
        return any("found_inf" in vars(optimizer) for optimizer in self.inspection.optimizers)

    def restore_state(self) -> None:
        if self._snapshot and self._is_in_scaled_step() and not self._has_scaled_step:
            # On resuming, the scaler deletes attributes that the snapshot lacks. Advance to a plain step.
            for optimizer in self.inspection.optimizers:
                vars(optimizer).pop("_step_supports_amp_scaling", None)
            self._run_unmeasured_steps(lambda: self.run_step(repeat(self.batches[0])))
        if self._snapshot is None or self._step_count + _MIN_TRIAL_STEPS > self._max_step_count:
            self._start_loop()
        else:
            self._snapshot.restore_state()
        self._restored_count = self._step_count

    def prepare_update(self) -> None:
        if not self._is_repeatable:
            self._snapshot = None  # only a new start reproduces the loop's iterators and counters
            return
        if self._snapshot and not self._driver.prefetched_batch_count:
            return
        self.restore_state()
        if snapshot := self._snapshot:  # replace the batch that Accelerate has fetched in advance
            source = map(batches.copy_batch, repeat(self.batches[0]))
            self._run_unmeasured_steps(lambda: self._driver.restore_state(snapshot, source))

    def _run_unmeasured_steps(self, run_steps: Callable[[], object]) -> None:
        """Call `run_steps`. If the loop ends or fails there, the next `restore_state` starts it again."""
        try:
            run_steps()
        except Exception:  # an error of the unmodified loop is raised again by the step that follows
            self._snapshot = None

    def sample_complete_update(self, sample_update: Callable[[], UpdateSample]) -> UpdateSample:
        for _ in range(_MAX_UPDATE_ATTEMPTS):  # the last update of an epoch may accumulate fewer batches
            sample = sample_update()
            if self._last_loss_count == self._loss_count or not self._is_repeatable:
                break
        return sample

    @property
    def has_stable_baseline(self) -> bool:
        return not self._is_repeatable  # otherwise a local counter may have a gradual effect

    @property
    def is_exhausted(self) -> bool:
        return self._step_count >= self._max_step_count

    def ignore_losses(self) -> AbstractContextManager[None]:
        return self._driver.ignore_losses()

    def run_step(self, source: Iterator[Any]) -> Any:
        __tracebackhide__ = True
        return self._run_driver_step(map(self._protect_batch, source) if self._is_fed else None)

    def run_steps(self, source: Iterator[Any], max_count: int, deadline: SearchDeadline) -> int:
        __tracebackhide__ = True
        start_count = self._step_count
        end_count = min(start_count + max_count, self._max_step_count)

        def should_continue() -> bool:
            if self._step_count + 1 >= end_count or deadline.get_remaining_s() <= 0:
                return False
            self._step_count += 1
            self._wrap_schedulers()
            return True

        self._run_driver_step(map(self._protect_batch, source) if self._is_fed else None, should_continue)
        return self._step_count - start_count

    def _run_driver_step(
        self, source: Iterator[Any] | None = None, should_continue: Callable[[], bool] = lambda: False
    ) -> torch.Tensor | None:
        """Run a step on the batches of `source`, or on the loop's own, and return its first loss.

        Further steps follow while `should_continue()` is true.

        Raises:
            LoopFinishedError: The loop ended. From now on, it is restarted before it reaches this step.
            TuneError: It ended too early for any measurement.
        """
        __tracebackhide__ = True
        self._wrap_schedulers()
        snapshot, self._snapshot = self._snapshot, None  # any exception ends the loop
        self._driver.feed.source = source
        try:
            step = self._driver.run_steps_while(should_continue)
        except LoopFinishedError:
            if self._step_count >= _MIN_TRIAL_STEPS:
                self._max_step_count = self._step_count
                raise
            raise TuneError(
                f"The loop ended after {2 + self._step_count} steps, and tuning needs at least "
                f"{2 + _MIN_TRIAL_STEPS}. Increase its number of steps or epochs."
            ) from None
        except Exception as error:
            if not self._may_be_overrun(error):
                raise
            # A failing change raises in its first steps, and does so again after the restart.
            if (
                isinstance(error, IndexError)
                or self._step_count - self._restored_count >= _CHANGE_FAILURE_STEPS
            ):
                self._max_step_count = self._step_count
            raise LoopFinishedError(str(error)) from None
        finally:
            self._driver.feed.source = None
        self._snapshot, self._last_loss_count = snapshot, len(step.losses)
        self._step_count += 1
        return step.losses[0] if step.losses else None

    def _may_be_overrun(self, error: Exception) -> bool:
        """Return whether `error` may come from running more steps in a row than the unmodified loop does.

        An epoch of substituted batches is endless, so it can outrun a schedule or a table of batches.
        """
        if isinstance(error, IndexError):
            return self._step_count >= _MIN_TRIAL_STEPS
        if isinstance(error, WriteBlockedError | Warning) or is_out_of_memory_error(error):
            return False
        epoch_step_count = (batches.get_length(self.loader) or math.inf) / self.batches_per_call
        return 2 + self._step_count >= max(epoch_step_count - 1, 2 + _CHANGE_FAILURE_STEPS)

    def find_obstacle(self, change: RecipeChange) -> str | None:
        if "{model}" in change.code and not self.models:
            return "the loop calls no nn.Module"
        if self.framework and self.inspection.optimizers:
            return find_framework_obstacle(
                change, self.framework, type(self.inspection.optimizers[0]).__name__
            )
        wraps_loader = change.kind in ("prefetch", "resident")
        if wraps_loader and self._driver.feed.reader_modules[self.loader].startswith(
            _LOADER_WRAPPER_PACKAGES
        ):
            return "Fabric or Accelerate wraps the loader, and accepts only a DataLoader"
        return None
