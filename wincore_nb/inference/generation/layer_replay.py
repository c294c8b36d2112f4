"""Skips decoder layers during an allocation trace, and copies their events from an identical layer.

The trace is the same as if every layer had run. Where that cannot be established, `LayerReplayError` tells
the tracer to run them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wincore_nb._torch import private_api

# The first layer of a kind may differ, because it receives the embeddings. The next two must agree.
_TRACED_LAYERS_PER_KIND = 3
type AllocationEvent = tuple[int, int, int]  # allocation id, fixed bytes, and bytes per sequence


class LayerReplayError(Exception):
    """The model's layers do not repeat the same allocations."""


class EventRecorder(Protocol):
    """Appends each allocation and release to `events`. The id of an allocation is the index of its event."""

    events: list[AllocationEvent]

    def find_allocation_id(self, tensor: Tensor, min_id: int) -> int | None:
        """Return the id of the storage of `tensor`, or None if that is less than `min_id`."""


class _TensorLayout(NamedTuple):
    """An output of a layer. `offset` is the index of its allocation among the events of the call."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class _LayerCall:
    """One call of a layer, in a form that is equal for layers that allocate alike.

    Attributes:
        arguments: The shapes of the tensors that were passed.
        events: For each event, the index of the layer's call that made the allocation, the allocation's
            index among the events of that call, and the two sizes.
        outputs: The returned tensors and Nones.
        container: The type of the returned sequence, or None if the layer returned one tensor.
    """

    arguments: list[torch.Size]
    events: list[tuple[int, int, int, int]]
    outputs: list[_TensorLayout | None]
    container: Callable[[Any], Any] | None


class LayerPlan(NamedTuple):
    """The decoder layers, and for the index of each skipped layer, those of two traced layers of its kind."""

    layers: list[nn.Module]
    templates: dict[int, tuple[int, int]]


def plan_layer_replay(model: Any) -> LayerPlan:
    """Select the layers to skip: all but the model's last layer and the first few of each kind."""
    config = model.config.get_text_config(decoder=True)
    layer_count = getattr(config, "num_hidden_layers", 0)
    candidates = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == layer_count]
    if len(candidates) != 1 or len(set(layers := list(candidates[0]))) != layer_count:
        return LayerPlan([], {})
    per_layer_settings = [
        values
        for values in vars(config).values()
        if isinstance(values, list) and len(values) == layer_count and values != list(range(layer_count))
    ]
    indices_by_kind = defaultdict[Hashable, list[int]](list)
    for index, layer in enumerate(layers[:-1]):
        settings = repr([values[index] for values in per_layer_settings])
        indices_by_kind[settings, *map(_describe_module, layer.modules())].append(index)
    templates = {
        index: (indices[_TRACED_LAYERS_PER_KIND - 2], indices[_TRACED_LAYERS_PER_KIND - 1])
        for indices in indices_by_kind.values()
        for index in indices[_TRACED_LAYERS_PER_KIND:]
    }
    return LayerPlan(layers, templates)


def _describe_module(module: nn.Module) -> Hashable:
    """Return what may determine the allocations of `module`: its class, settings and parameter shapes."""
    settings = [
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, (int, str)) and not name.startswith(("layer_id", "layer_num"))
    ]
    return type(module), *settings, *(parameter.shape for parameter in module.parameters(recurse=False))


class LayerReplayer:
    """Records the calls of the template layers during one trace, and replays them for the skipped layers."""

    def __init__(self, plan: LayerPlan, recorder: EventRecorder) -> None:
        self._plan, self._recorder = plan, recorder
        self._calls = defaultdict[int, list[_LayerCall]](list)  # by the index of a template layer
        self._event_ranges = defaultdict[int, list[range]](list)  # of each call, by layer index

    @contextmanager
    def patch_layers(self) -> Iterator[None]:
        """Replace `forward` of the skipped layers, and wrap that of their templates."""
        layers, templates = self._plan
        traced = {index for pair in templates.values() for index in pair}
        forwards = {index: partial(self._record_call, index, layers[index].forward) for index in traced}
        forwards |= {index: partial(self._skip_call, index) for index in templates}
        for index, forward in forwards.items():
            vars(layers[index])["forward"] = forward
        try:
            yield
        finally:
            for index in forwards:
                del vars(layers[index])["forward"]

    def resolve_cache_layers(self, cache_layers: list[Any]) -> list[Any]:
        """Return the layers of a KV cache, with that of each skipped layer replaced by its template's."""
        layers, templates = self._plan
        if templates and len(cache_layers) != len(layers):
            raise LayerReplayError("The KV cache does not have one entry per layer.")
        return [cache_layers[templates[i][1]] if i in templates else c for i, c in enumerate(cache_layers)]

    def validate_lifetimes(self, event_ids: NDArray[np.int64]) -> None:
        """Raise `LayerReplayError` if other code released what a template layer kept, such as its KV cache.

        The copies of those allocations are not tensors, so that code could not release them. `event_ids`
        is the allocation id of each event of the trace.
        """
        events = self._recorder.events
        kept_ids: set[int] = set()
        for index, calls in self._calls.items():
            for call, event_range in zip(calls, self._event_ranges[index], strict=True):
                for event_index in event_range:  # an id occurs at its allocation and at its release
                    kept_ids ^= {events[event_index][0]}
                kept_ids -= {event_range.start + layout.offset for layout in call.outputs if layout}
        if np.isin(event_ids, list(kept_ids)).sum() > len(kept_ids):
            raise LayerReplayError("An allocation of a layer is released outside it.")

    def _record_call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        events, event_ranges = self._recorder.events, self._event_ranges[index]
        start = len(events)
        result = forward(*args, **kwargs)
        event_ranges.append(range(start, len(events)))
        container = type(result) if type(result) in (tuple, list) else None
        outputs = [self._describe_output(output, start) for output in (result if container else [result])]
        relative_events = [
            (*_locate_id(id_, event_ranges), fixed, scaled) for id_, fixed, scaled in events[start:]
        ]
        self._calls[index].append(_LayerCall(_list_shapes(args, kwargs), relative_events, outputs, container))
        return result

    def _describe_output(self, output: Any, start: int) -> _TensorLayout | None:
        if output is None:
            return None
        allocation_id = self._recorder.find_allocation_id(output, start) if type(output) is Tensor else None
        if allocation_id is None or output.nbytes != output.untyped_storage().nbytes():
            raise LayerReplayError("An output of a layer is not a whole new tensor.")
        return _TensorLayout(allocation_id - start, output.shape, output.stride(), output.dtype)

    def _skip_call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        with private_api.DisableTorchFunction():  # the tracer's function mode would double the time
            return self._replay_call(index, _list_shapes(args, kwargs))

    def _replay_call(self, index: int, arguments: list[torch.Size]) -> Any:
        events, event_ranges = self._recorder.events, self._event_ranges[index]
        call = self._get_template_call(index, len(event_ranges))
        start = len(events)
        if call.arguments != arguments:
            raise LayerReplayError("Identical layers receive different arguments.")
        event_ranges.append(range(start, start + len(call.events)))
        copies = [(event_ranges[i].start + offset, fixed, scaled) for i, offset, fixed, scaled in call.events]
        # The outputs are real meta tensors, so that the recorder observes when the caller releases them.
        tensors = {}
        for layout in sorted(set(filter(None, call.outputs))):
            events += copies[len(events) - start : layout.offset]
            tensors[layout] = torch.empty_strided(
                layout.shape, layout.stride, dtype=layout.dtype, device="meta"
            )
        events += copies[len(events) - start :]
        if events[start:] != copies:
            raise LayerReplayError("The outputs of a layer share memory.")
        outputs = [layout and tensors[layout] for layout in call.outputs]
        return call.container(outputs) if call.container else outputs[0]

    def _get_template_call(self, index: int, call_index: int) -> _LayerCall:
        first, second = (self._calls[i][call_index : call_index + 1] for i in self._plan.templates[index])
        if not first or first != second:
            raise LayerReplayError("Identical layers allocate differently.")
        return first[0]


def _locate_id(allocation_id: int, event_ranges: list[range]) -> tuple[int, int]:
    """Return the index of the range that contains `allocation_id`, and its offset in that range."""
    for index, event_range in enumerate(event_ranges):
        if allocation_id in event_range:
            return index, allocation_id - event_range.start
    raise LayerReplayError("A layer releases memory that other code allocated.")


def _list_shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Size]:
    return [value.shape for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
