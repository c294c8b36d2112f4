"""A training loop that the user has written as `step(batch)`, a model and a loader."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from wincore_nb._torch.mutable_state_walker import (
    MutableStateWalker,
    expand_extra_roots,
    find_optimization_objects,
)
from wincore_nb.experiment.session import open_driver
from wincore_nb.experiment.step_driver import StepCallDriver
from wincore_nb.tune import batches
from wincore_nb.tune.changes import list_parameters
from wincore_nb.tune.dataset_writes import may_step_modify_dataset
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.recompile_limit import extend_recompile_limit
from wincore_nb.tune.step_inspection import inspect_step
from wincore_nb.tune.training_loop import TrainingLoop


class StepFunctionLoop(TrainingLoop):
    """Adapts a `StepCallDriver` to the search. Trials begin from the state before the search.

    Call `inspect_behavior` and then `run_step`, both inside `isolate_side_effects`.
    """

    def __init__(self, step: Callable[..., Any], model: nn.Module, loader: Any, also: Iterable[Any]) -> None:
        super().__init__([model], loader)
        self.step = step
        self.walker = MutableStateWalker().visit_roots([step, model, *expand_extra_roots(also)])
        if self.walker.is_missing_optimizer_or_scheduler():
            self.walker.visit_roots(find_optimization_objects(model))
        self.walker.visit_roots([loader, getattr(loader, "__dict__", None)], is_data=True)
        self._one_cycle_schedulers = [each for each in self.walker.objects if isinstance(each, OneCycleLR)]
        self._driver: StepCallDriver
        self._next_batch: list[Any] = []  # empty while the driver starts

    @contextmanager
    def isolate_side_effects(self) -> Iterator[None]:
        """Open the experiment, which contains the block's side effects and restores all state on exit."""
        __tracebackhide__ = True
        create_driver = partial(StepCallDriver, self._iterate_calls, self.walker)
        with extend_recompile_limit(), open_driver(create_driver, self.walker) as self._driver:
            yield

    def inspect_behavior(self, deadline: SearchDeadline) -> None:
        """Load sample batches and run a few steps, to detect optimizers, precision and mutations."""
        __tracebackhide__ = True
        self._driver.on_progress = deadline.check_interrupt
        with self._inspect_loading(deadline):
            # Drift is measured on the first batch, so it must be identical in every trial.
            self._driver.extend_initial_state(self.batches[0])
            self.restore_state()
            self._inspect_first_batch(deadline)
        if (loader := batches.get_data_loader(self.loader)) is not None:
            self.step_mutates_dataset |= may_step_modify_dataset(self.step, loader)
        trained = list_parameters(*self.inspection.optimizers)
        if trained and set(trained).isdisjoint(self.weights):
            raise TuneError(
                "The optimizer in step updates no parameter of model. Pass the model that step trains."
            )
        self._collect_weights()

    def _inspect_first_batch(self, deadline: SearchDeadline) -> None:
        mutations = []

        def run_first_batch() -> None:
            deadline.report_progress()
            batch_copy, is_modified = batches.copy_and_track_batch(self.batches[0])
            self._call_step(batch_copy)
            mutations.append(is_modified())

        has_optimizer = self._driver.optimizers or any(isinstance(x, Optimizer) for x in self.walker.objects)
        self.inspection = inspect_step(run_first_batch, 2 if has_optimizer else 0)
        self._mutates_batches = any(mutations)

    def _iterate_calls(self) -> Iterator[Callable[[], Any]]:
        """Yield a call on the batch that `_call_step` has queued, or else on the first batch."""
        first_batch = self.batches[0] if self.batches else self._load_batch_without_workers()
        call_with_batch = batches.select_calling_convention(self.step, first_batch)
        while True:
            self._wrap_schedulers()
            batch = self._next_batch[0] if self._next_batch else batches.copy_batch(first_batch)
            yield partial(call_with_batch, batch)

    def _load_batch_without_workers(self) -> Any:
        """Load the first batches in this process, where the experiment can block writes to the dataset."""
        source = batches.copy_loader(self.loader)
        if (data_loader := batches.get_data_loader(source)) is not None:
            vars(data_loader).update(num_workers=0, persistent_workers=False, timeout=0)
        return batches.load_first_batches(source, lambda: None)[0][0]

    def restore_state(self) -> None:
        __tracebackhide__ = True
        if not self._driver.is_suspended:  # it has not started, or a trial has raised an exception
            self._driver.start()
            for step in self._driver.first_steps:
                step.model_calls.clear()  # their outputs would count toward the peak memory
        self._driver.result = None
        self._driver.initial_state.restore_state()

    def ignore_losses(self) -> AbstractContextManager[None]:
        return self._driver.ignore_losses()

    def run_step(self, source: Iterator[Any]) -> Any:
        __tracebackhide__ = True
        return self._call_step(self._protect_batch(next(source)))

    def _call_step(self, batch: Any) -> Any:
        __tracebackhide__ = True
        self._next_batch.append(batch)
        try:
            self._driver.run_step()
        finally:
            self._next_batch.clear()
        return self._driver.result
