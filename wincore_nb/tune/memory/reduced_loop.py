"""Runs a loop that does not fit in memory, by letting its models compute only a few samples of each batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor
from wincore_nb.experiment.loop_driver import LoopDriver
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.experiment.step_observer import LoopStep
from wincore_nb.tune.changes import list_parameters
from wincore_nb.tune.memory.batch_splitting import (
    BatchArguments,
    find_sample_list,
    is_sample_list,
    slice_samples,
)
from wincore_nb.tune.memory.chunked_loss import create_deferring_forward, find_logit_module
from wincore_nb.tune.memory.micro_batches import MicroBatchForward
from wincore_nb.tune.memory.offloading import offload_saved_tensors
from wincore_nb.tune.memory.repeated_output import RepeatedOutput
from wincore_nb.tune.memory.sliced_update import install_sliced_updates
from wincore_nb.tune.suspended_loop import SuspendedLoop

REDUCED_CHUNK_COUNT = 32
_MAX_SMALL_TENSOR_BYTES = 2**16
_MAX_UNUSED_BATCHES = 256  # a Trainer fetches all that it accumulates in advance
_MIN_ALLOCATED_FRACTION = 0.95  # of the reserved GPU memory; below it, the memory is fragmented


class Reduction(NamedTuple):
    """How a step differs from the user's, in order to need less memory.

    Attributes:
        sample_count: The number of samples that each model computes, or None for all. The outputs are
            repeated to the batch's size, so the code around the model works as usual.
        defers_logits: Whether a cross-entropy is chunked.
        slices_updates: Whether optimizers update a part of the weights at a time.
        is_eager: Whether compiled models run eagerly.
        offloads: Whether the tensors saved for the backward pass move to RAM.
        cuts_batches: Whether loaders yield only `sample_count` samples, so that the loss shrinks too.
        reduces_loss: Whether the loss of repeated outputs skips the repetitions, if it can.
        batch_size: If given, `sample_count` applies only to the calls that have this many samples.
    """

    sample_count: int | None = None
    defers_logits: bool = False
    slices_updates: bool = False
    is_eager: bool = False
    offloads: bool = False
    cuts_batches: bool = False
    reduces_loss: bool = False
    batch_size: int | None = None


class BatchReducer:
    """Applies a `Reduction` to every outermost module call.

    Attributes:
        dim: The batch dimension of the models' inputs, or None if they are lists of samples.
        input_shapes: The shape of each model's first tensor argument in its first reduced call, or the
            length of its list.
    """

    def __init__(self) -> None:
        self.dim: int | None = 0
        self.input_shapes: dict[nn.Module, torch.Size] = {}
        self._reduction, self._patches = Reduction(), Patches()
        self._is_in_model = False
        self._unused_batch_count = 0  # the cut batches since a model was last called
        self._fetched_size: int | None = None  # of the latest batch of a loader

    @contextmanager
    def apply_reduction(self, reduction: Reduction) -> Iterator[None]:
        """Replace the current reduction in the block."""
        previous = self._reduction
        try:
            self._install(reduction)
            with torch.compiler.set_stance("force_eager" if reduction.is_eager else "default"):
                yield
        finally:
            self._install(previous)

    def _install(self, reduction: Reduction) -> None:
        self._patches.undo()
        self._reduction, call_module = reduction, nn.Module.__call__

        def call_reduced_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._is_call_nested() or next(module.parameters(), None) is None:
                return call_module(module, *args, **kwargs)
            with self._reduce_model(module):
                return call_module(module, *args, **kwargs)

        if reduction.sample_count:
            self._patches.set_attribute(nn.Module, "__call__", call_reduced_module)
        if reduction.slices_updates:
            install_sliced_updates(self._patches)

    def _is_call_nested(self) -> bool:
        """Return whether a model is running. Checkpoints and micro-batches also do so after its call."""
        if self._is_in_model or private_api.get_current_graph_task_id() != -1:
            return True
        return any(
            isinstance(x.forward, MicroBatchForward) and x.forward.model.is_running for x in self.input_shapes
        )

    def cut_batch(self, batch: Any, loader: DataLoader[Any]) -> Any:
        """Return a batch of `loader` as the current reduction requires.

        Raises:
            RuntimeError: The loop skips the cut batches, as it may do with an incomplete last one.
        """
        size, count = loader.batch_size, self._reduction.sample_count
        self._unused_batch_count += bool(self._reduction.cuts_batches or self._reduction.batch_size)
        if self._unused_batch_count > _MAX_UNUSED_BATCHES:
            self._unused_batch_count = 0
            raise RuntimeError(f"The loop skips every batch of {count} samples.")
        if size and count and count < size and self._reduction.cuts_batches:
            batch, size = slice_samples(batch, size, 0, count), count
        self._fetched_size = size
        return batch

    def run_step(self, run_driver_step: Callable[..., LoopStep], *args: Any, **kwargs: Any) -> LoopStep:
        """Offload for one step. Saved-tensor hooks form a stack, so `_install` could not replace them."""
        __tracebackhide__ = True
        with offload_saved_tensors() if self._reduction.offloads else nullcontext():
            return run_driver_step(*args, **kwargs)

    @contextmanager
    def _reduce_model(self, model: nn.Module) -> Iterator[None]:
        """Wrap `forward` for one call, so that hooks still see the whole batch."""
        with ExitStack() as stack:
            self._is_in_model, self._unused_batch_count = True, 0
            stack.callback(setattr, self, "_is_in_model", False)
            if self._reduction.defers_logits and (layer := find_logit_module(model)):
                _replace_forward(layer, create_deferring_forward(layer, REDUCED_CHUNK_COUNT), stack)
            _replace_forward(model, partial(self._run_forward, model, model.forward), stack)
            yield

    def _run_forward(
        self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        if not self.input_shapes and self._receives_list(args, kwargs):
            self.dim = None
        elif not self.input_shapes and _is_sequence_first(model, list_tensors((args, kwargs))):
            self.dim = 1
        arguments, count = BatchArguments(args, kwargs, self.dim), self._reduction.sample_count or 0
        if arguments.batch_size and torch.is_grad_enabled():
            is_list = self.dim is None
            shape = (
                torch.Size([arguments.batch_size]) if is_list else arguments.list_batched_tensors()[0].shape
            )
            self.input_shapes.setdefault(model, shape)
        if arguments.batch_size <= count or self._reduction.batch_size not in (None, arguments.batch_size):
            return forward(*args, **kwargs)
        selected = arguments.select_arguments(0, count)
        output = RepeatedOutput(
            forward(*selected.args, **selected.kwargs), count, arguments.batch_size, self.dim
        )
        return output.build_output(self._reduction.reduces_loss)

    def _receives_list(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether the first argument is a list of samples, and not of several batched inputs."""
        if not (items := find_sample_list(args, kwargs)):
            return False
        if self._fetched_size:
            return is_sample_list(items, self._fetched_size)
        return len({each.shape[:1] for each in list_tensors(items)}) != 1


def _is_sequence_first(model: nn.Module, inputs: list[Tensor]) -> bool:
    """Return whether `inputs` are the sequence and hidden state of an RNN without `batch_first`."""
    first_sizes, second_sizes = ({each.shape[dim : dim + 1] for each in inputs} for dim in (0, 1))
    has_rnn = any(isinstance(each, nn.RNNBase) and not each.batch_first for each in model.modules())
    return has_rnn and len(first_sizes) > len(second_sizes) == 1


def _replace_forward(module: nn.Module, forward: Callable[..., Any], stack: ExitStack) -> None:
    attributes = vars(module)
    if "forward" in attributes:
        stack.callback(attributes.__setitem__, "forward", attributes["forward"])
    else:
        stack.callback(attributes.pop, "forward")
    attributes["forward"] = forward


def defragment_state(optimizers: list[Optimizer], snapshot: StateSnapshot) -> None:
    """Allocate the optimizers' state again, if it is scattered over the cached blocks of a reduced step.

    Those blocks could never be released, so a recipe might fail its trial although it fits in a new run.
    """
    states = list_tensors([list(each.state.values()) for each in optimizers])
    states = [x for x in states if type(x) is Tensor and x.is_cuda and is_dense_tensor(x) and x.ndim]
    if not states or any(group.get("capturable") for each in optimizers for group in each.param_groups):
        return  # a CUDA graph may hold the addresses
    torch.cuda.empty_cache()
    device = states[0].device
    if torch.cuda.memory_allocated(device) < _MIN_ALLOCATED_FRACTION * torch.cuda.memory_reserved(device):
        try:
            for storage in (each.untyped_storage() for each in states):
                if storage.resizable():
                    storage.resize_(0)
            torch.cuda.empty_cache()
        finally:
            snapshot.restore_state()


class ReducedLoop(SuspendedLoop):
    """A loop that always starts under `start_reduction`, and whose saved state keeps no gradients alive."""

    def __init__(self, driver: LoopDriver, start_reduction: Reduction, patches: Patches) -> None:
        super().__init__(driver)
        self.reducer, self.start_reduction = BatchReducer(), start_reduction
        self._weights_with_gradients: list[Tensor] = []
        patches.set_attribute(driver.feed, "transform_batch", self.reducer.cut_batch)
        patches.set_attribute(driver, "start", partial(self._start_driver, driver.start))
        patches.set_attribute(driver, "run_step", partial(self.reducer.run_step, driver.run_step))
        patches.set_attribute(
            driver, "save_state", partial(self._save_driver_state, driver, driver.save_state)
        )

    def _start_driver(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        self._weights_with_gradients = []
        self.reducer.input_shapes.clear()  # frees a model that the loop is about to build again
        with self.reducer.apply_reduction(self.start_reduction):
            start(*args, **kwargs)

    def _save_driver_state(
        self, driver: LoopDriver, save_state: Callable[[], StateSnapshot]
    ) -> StateSnapshot:
        """Save the state without the last step's gradients, which would double their memory in each trial."""
        weights = list_parameters(*driver.optimizers)
        self._weights_with_gradients = [p for p in weights if p.grad is not None and not p.grad.is_sparse]
        for weight in self._weights_with_gradients:
            weight.grad = None
        snapshot = save_state()
        defragment_state(driver.optimizers, snapshot)
        self._create_gradients()
        return snapshot

    def _create_gradients(self) -> None:
        for weight in self._weights_with_gradients:
            if weight.grad is None:  # the statements after `optimizer.step()` may read it
                weight.grad = torch.zeros_like(weight)

    def count_persistent_bytes(self) -> int:
        """Return the size of the weights, their gradients and the optimizers' state."""
        states = [list(optimizer.state.values()) for optimizer in self.inspection.optimizers]
        tensors = [*nn.ModuleList(self.models).parameters(), *self.weights, *list_tensors(states)]
        return sum(each.nbytes for each in tensors)

    @contextmanager
    def skip_large_values(self) -> Iterator[None]:
        """Restore no large tensor's values in the block. That takes long, and changes no time or memory."""
        self._limit_restored_bytes(_MAX_SMALL_TENSOR_BYTES)
        try:
            yield
        finally:
            self._limit_restored_bytes(math.inf)

    def _limit_restored_bytes(self, max_bytes: float) -> None:
        if self._snapshot:
            self._snapshot.max_restored_bytes = max_bytes

    def prepare_update(self) -> None:
        with self.skip_large_values():  # the step that follows restores the state again
            super().prepare_update()

    def restore_state(self) -> None:
        super().restore_state()
        self._create_gradients()
