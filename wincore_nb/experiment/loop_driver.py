"""Runs an unedited training loop one step at a time.

The loop runs in a greenlet, on the calling thread, and is suspended at each step boundary: just after the
last optimizer of a round has stepped. A step therefore begins with the statements that follow
`optimizer.step()`, and includes every accumulated batch. In a loop with no optimizer, the boundary is the
end of each backward pass.
"""

from __future__ import annotations

import contextvars
import gc
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice, repeat
from types import FrameType
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch import nn
from torch.optim import Optimizer

from wincore_nb._torch.mutable_state_walker import MutableStateWalker, find_optimization_objects
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.tensor_tree import map_tensors
from wincore_nb.experiment.batch_feed import BatchFeed
from wincore_nb.experiment.errors import ExperimentError, LoopFinishedError
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.experiment.step_observer import LoopStep, StepObserver
from wincore_nb.experiment.write_guard import WriteGuard

_MAX_BACKWARD_PASSES_PER_STEP = 128  # beyond this, the loop is assumed to have no optimizer
_NATIVE_PADDING_FRAMES = 128
_AUTOCAST_DEVICES = ("cpu", "cuda")


class LoopDriver:
    """Starts, steps, rewinds and stops the loop in `train_fn`. Create it with `open_experiment`.

    Attributes:
        initial_state: The state before the experiment.
        on_progress: Called inside the loop at each fetch, backward pass and step. It may raise.
        before_module_call: Receives each module that the first steps call.
        feed: The training loader, and the means to substitute its batches.
        first_steps: The two steps that `start` ran, with their model calls.
        models: The modules that those steps called directly, in order.
        optimizers: The optimizers of those steps. A model built by `train_fn` is new after each `start`.
    """

    def __init__(
        self,
        train_fn: Callable[[], object],
        initial_state: StateSnapshot,
        guard: WriteGuard,
        on_progress: Callable[[], object],
    ) -> None:
        self.feed = BatchFeed(self._is_in_loop, self._run_fetch)
        self.before_module_call: Callable[[nn.Module], object] = lambda module: None
        self.first_steps: list[LoopStep] = []
        self.models: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._train_fn, self.initial_state = train_fn, initial_state
        self._guard, self.on_progress = guard, on_progress
        self._observer = StepObserver(self._is_in_loop, self._handle_backward, self._handle_optimizer_step)
        self._loop: greenlet | None = None
        self._is_stopping = self._has_no_optimizer = False
        self._round_keys: list[int] = []  # of the optimizers in the first round
        self._first_round: LoopStep | None = None  # until it is known to have ended
        self._step_start_fetch_count = 0
        self._boundary_key: int | None = None
        self._should_continue: Callable[[], bool] | None = None

    @property
    def is_suspended(self) -> bool:
        """Whether the loop has started, and has neither returned nor raised."""
        return bool(self._loop)

    @property
    def prefetched_batch_count(self) -> int:
        """The number of batches that the started loop fetches before it needs them, as Accelerate does."""
        first, second = self.first_steps
        return max(0, first.batch_count - second.batch_count) if second.batch_count else 0

    def install(self, patches: Patches) -> None:
        """Patch torch until `patches` is undone."""
        self.feed.install(patches)
        self._observer.install(patches)

    def start(self) -> None:
        """Restore the initial state, and run `train_fn` from its beginning to the end of its second step.

        Raises:
            ExperimentError: `train_fn` does not train, or takes fewer than two steps.
        """
        __tracebackhide__ = True
        self.stop()
        self.initial_state.restore_state()
        self._guard.overlay.discard_training_files()
        self.feed.reset_loader()
        self._observer.reset_nesting()
        self._round_keys, self._boundary_key, self._first_round, self.first_steps = [], None, None, []
        self.models, self.optimizers = [], []
        if (
            torch.cuda.is_initialized()
        ):  # `train_fn` may build its model again, which must not double the memory
            gc.collect()
        self._loop = greenlet(_pad_native_stack(self._train_fn))
        self._loop.gr_context = contextvars.copy_context()
        try:
            while len(self.first_steps) < 2:
                step = self.run_step(records_calls=True)
                if step.backward_count > 1 and self._has_no_optimizer:  # it has only just been detected
                    return self.start()
                self.first_steps.append(step)
        except LoopFinishedError:
            has_backward = self.first_steps or self._observer.step.backward_count
            if has_backward and not self._round_keys and not self._has_no_optimizer:
                self._has_no_optimizer = True
                return self.start()
            raise ExperimentError(
                "The code finished before its second training step. It must contain the whole training "
                "loop, which calls backward() at least twice."
            ) from None
        self._guard.overlay.mark_end_of_setup()
        steps = self.first_steps
        self.models = list(dict.fromkeys(call.module for step in steps for call in step.model_calls))
        self.optimizers = list(dict.fromkeys(each for step in steps for each in step.optimizers))

    def run_step(self, records_calls: bool = False) -> LoopStep:
        """Resume the loop until its next step boundary. An exception of the user's code propagates.

        Args:
            records_calls: Whether to fill in `model_calls`. Compiled models then run eagerly.

        Raises:
            LoopFinishedError: `train_fn` returned first.
        """
        __tracebackhide__ = True
        loop = self._loop
        if loop is not None and not loop.dead:
            self._observer.step, self._step_start_fetch_count = LoopStep(), self.feed.fetch_count
            self._guard.scope.raise_if_blocked()
            # Libraries run tools such as `git` and `nvidia-smi` while they are being set up.
            self._guard.blocks_subprocesses = bool(self.first_steps)
            self._guard.blocks_user_subprocesses = True
            loop.parent = getcurrent()
            try:
                recording = self._observer.record_model_calls(self.before_module_call)
                with recording if records_calls else nullcontext():
                    _switch_to(loop)
            except SystemExit as exit_request:  # such as `sys.exit(main())`
                if exit_request.code not in (None, 0):
                    raise
            finally:
                self._guard.blocks_subprocesses = self._guard.blocks_user_subprocesses = False
        if loop is None or loop.dead:
            raise LoopFinishedError("The training loop has finished.")
        return self._finish_step()

    def run_steps_while(self, should_continue: Callable[[], bool]) -> LoopStep:
        """Run steps until `should_continue()` is false at a boundary, and return the last one.

        The loop is not suspended in between, which would slow down a very short step.
        """
        __tracebackhide__ = True
        self._should_continue = should_continue
        try:
            return self.run_step()
        finally:
            self._should_continue = None

    @contextmanager
    def ignore_losses(self) -> Iterator[None]:
        """Leave `LoopStep.losses` empty in the block, which saves a kernel launch per backward pass."""
        self._observer.records_losses = False
        try:
            yield
        finally:
            self._observer.records_losses = True

    def list_frames(self) -> list[FrameType]:
        """Return the stack of the suspended loop, outermost first."""
        frames, frame = [], self._loop.gr_frame if self._loop else None
        while frame:
            frames.append(frame)
            frame = frame.f_back
        return frames[::-1]

    def save_state(self) -> StateSnapshot:
        """Save the state at this step boundary, including the objects that `train_fn` has built."""
        roots = [self._train_fn, *self.models, *self.optimizers]
        for frame in self.list_frames():
            if frame.f_locals is not frame.f_globals and not _is_own_frame(frame):
                roots += frame.f_locals.values()
        walker = MutableStateWalker().visit_roots(roots)
        if self.optimizers and walker.is_missing_optimizer_or_scheduler():
            walker.visit_roots(find_optimization_objects(nn.ModuleList(self.models)))
        snapshot = StateSnapshot()
        snapshot.save_state(walker)
        return snapshot

    def restore_state(self, snapshot: StateSnapshot, batches: Iterator[Any] | None = None) -> None:
        """Restore a result of `save_state` from the same `start`.

        Iterators and the counters in a function's local variables keep advancing.

        Args:
            snapshot: The state to restore.
            batches: The batches that the following steps train on, in place of the loader's own. The loop
                may modify them.
        """
        self.feed.source = None
        if batches is not None and self.prefetched_batch_count:  # those must be replaced too
            queued, second = list(islice(batches, self.prefetched_batch_count)), self.first_steps[1]
            step_count = math.ceil(len(queued) / second.batch_count)
            padding = repeat(queued[0], step_count * second.batch_count - len(queued))
            self.feed.source = chain((map_tensors(torch.clone, batch) for batch in padding), queued)
            for _ in range(step_count):
                self.run_step()
        snapshot.restore_state()
        self.feed.source = batches

    def stop(self) -> None:
        """Unwind the loop, which runs its `finally` blocks and none of the code after it."""
        loop, self._is_stopping = self._loop, True
        try:
            if loop:
                loop.parent = getcurrent()
                _switch_to(loop)
        finally:
            self._loop, self._is_stopping = None, False

    @contextmanager
    def stop_at_loop_end(self, notes: list[str]) -> Iterator[None]:
        """End the block if the loop finishes, or reaches a blocked side effect, which is added to `notes`."""
        __tracebackhide__ = True
        try:
            yield
        except Exception as raised:  # a library may replace the guard's error with its own
            if error := self._guard.scope.error:
                self.stop()
                self._guard.scope.error = None
                notes.append(f"{error.get_reason()}, so it was blocked, and the loop was stopped there.")
            elif not isinstance(raised, LoopFinishedError):
                raise

    def _is_in_loop(self) -> bool:
        return getcurrent() is self._loop

    def _finish_step(self) -> LoopStep:
        step, self._observer.step = self._observer.step, LoopStep()
        step.batch_count = self.feed.fetch_count - self._step_start_fetch_count
        self._step_start_fetch_count = self.feed.fetch_count
        return step

    def _run_fetch(self, fetch: Callable[[], Any]) -> Any:
        """Load a batch. A dataset may start a subprocess to decode it."""
        __tracebackhide__ = True
        self._report_progress()
        guard = self._guard
        blocked = guard.blocks_subprocesses, guard.blocks_user_subprocesses
        guard.blocks_subprocesses = guard.blocks_user_subprocesses = False
        try:
            return fetch()
        finally:
            guard.blocks_subprocesses, guard.blocks_user_subprocesses = blocked

    def _report_progress(self) -> None:
        if self._is_stopping:  # raised again if the loop has a bare `except`
            raise GreenletExit
        self.on_progress()

    def _handle_backward(self) -> None:
        self._report_progress()
        self.feed.record_backward()
        is_overdue = self._observer.step.backward_count >= _MAX_BACKWARD_PASSES_PER_STEP
        if is_overdue and not self._round_keys:
            self._has_no_optimizer = True
        if self._has_no_optimizer or (is_overdue and self._observer.step.optimizers):
            self._suspend_loop()

    def _handle_optimizer_step(self, optimizer: Optimizer) -> None:
        """Suspend the loop after the last optimizer of a round, which is known once one steps again."""
        if not self._observer.step.backward_count:  # `torch.autograd.grad` computed the gradients
            self.feed.record_backward()
        key = id(optimizer.param_groups[0]["params"][0])  # the loop may rebuild the optimizer itself
        if self._boundary_key is None:
            if key not in self._round_keys:
                self._round_keys.append(key)
                self._first_round = _merge_steps(self._first_round, self._finish_step())
                return
            self._boundary_key = self._round_keys[-1]
            self.first_steps += filter(None, [self._first_round])
        if key == self._boundary_key:
            self._suspend_loop()

    def _suspend_loop(self) -> None:
        if self._should_continue and self._should_continue():
            self._finish_step()
        else:
            _switch_to(getcurrent().parent)
        self._report_progress()


def _pad_native_stack(function: Callable[[], object]) -> Callable[[], object]:
    """Return a function that calls `function` below many C frames, and adds no Python frame.

    Every C++ error of torch records a backtrace of up to 64 frames. Past a greenlet's first frame, the stack
    has since been overwritten, and unwinding into it would crash the process.
    """
    calls: Iterator[object] = map(operator.call, [function])
    for _ in range(_NATIVE_PADDING_FRAMES):
        calls = enumerate(calls)
    return partial(next, calls)


def _merge_steps(earlier: LoopStep | None, step: LoopStep) -> LoopStep:
    if earlier is None:
        return step
    return LoopStep(**{name: value + getattr(step, name) for name, value in vars(earlier).items()})


def _switch_to(target: Any) -> None:
    """Switch greenlets. They share the thread's grad mode and autocast, so restore both on return."""
    __tracebackhide__ = True
    is_grad_enabled = torch.is_grad_enabled()
    autocast_states = {device: torch.is_autocast_enabled(device) for device in _AUTOCAST_DEVICES}
    try:
        target.switch()
    finally:
        torch.set_grad_enabled(is_grad_enabled)
        for device, is_enabled in autocast_states.items():
            torch.set_autocast_enabled(device, is_enabled)


def _is_own_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("wincore_nb.")
