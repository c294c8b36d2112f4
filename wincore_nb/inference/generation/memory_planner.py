"""Implements `plan_generation`, which finds the maximum batch size from a model's config alone."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable
from itertools import chain
from math import isfinite
from numbers import Real
from typing import Any

import torch

from wincore_nb import hardware
from wincore_nb.inference.errors import format_single_line
from wincore_nb.inference.generation.allocation_tracer import AllocationTracer
from wincore_nb.inference.generation.batch_size_search import MAX_SEQUENCES, MemoryModel
from wincore_nb.inference.generation.configs import (
    build_meta_model,
    create_unsupported_error,
    format_architecture,
    read_config,
)
from wincore_nb.inference.generation.models import get_max_positions, suppress_transformers_output
from wincore_nb.inference.generation.plan_result import GenerationPlan, LengthCapacity
from wincore_nb.inference.generation.validation import validate_int
from wincore_nb.precision import resolve_dtype
from wincore_nb.results.formatting import format_dtype, parse_size
from wincore_nb.results.progress import create_progress_bar

_MIB = 2**20
_MAX_LENGTH, _DEFAULT_LENGTH, _MIN_TABLE_LENGTH, _MAX_TABLE_ROWS = 2**22, 2048, 128, 6
_KERNELS_BYTES = 256 * _MIB  # CUDA loads kernels on first use, outside torch's allocator


@torch.inference_mode(False)  # in that mode composite operators hide their intermediate allocations
def plan_generation(
    config: Any,
    length: int | None = None,
    *,
    sequences: int | None = None,
    new_tokens: int = 64,
    memory: int | str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    cache: str = "dynamic",
    attention: str | None = None,
    padded: bool = False,
    progress: bool = True,
) -> GenerationPlan:
    """Compute how many sequences of a given length fit in memory in one `generate` call.

    No weights are loaded. The plan is for greedy, uncompiled generation on one device.

    Args:
        config: A transformers config or model, a dict, or the path of a config.json or its directory.
        length: The number of tokens per sequence, including `new_tokens`. The default is 2,048 or the
            model's maximum, whichever is smaller.
        sequences: A required batch size. Without `length`, the maximum length at which it fits is
            found.
        new_tokens: The number of generated tokens per sequence. The rest of `length` is the prompt.
        memory: The memory that torch may use on a CUDA GPU, in bytes or as text such as "24GiB". The
            default is the free memory of `device`.
        device: The device to plan for. The default is the model's GPU, else the current GPU, else the
            CPU.
        dtype: The dtype of the weights. The default is the model's or the config's.
        cache: "dynamic" or "static".
        attention: "sdpa" or "eager". The default is the implementation that transformers selects.
        padded: Whether the prompts differ in length, which requires attention masks.
        progress: Whether to show a progress bar.

    Returns:
        The plan, which also covers several other lengths.

    Raises:
        ValueError: An argument is invalid, or the architecture is not supported.
        FileNotFoundError: `config` is a path that does not exist.
        ImportError: transformers is missing or too old.
    """
    if cache not in ("dynamic", "static"):
        raise ValueError(f"cache is {cache!r}, but must be 'dynamic' or 'static'.")
    validate_int("new_tokens", new_tokens, 1, _MAX_LENGTH)
    sequences = None if sequences is None else validate_int("sequences", sequences, 1, MAX_SEQUENCES)
    loaded_model = config if isinstance(config, torch.nn.Module) else None
    with suppress_transformers_output():
        config = read_config(config)
        max_length = min(get_max_positions(config) or _MAX_LENGTH, _MAX_LENGTH)
        length = None if length is None else validate_int("length", length, 2, max_length)
        target_device = _resolve_device(device, loaded_model, memory)
        budget_bytes, source = (
            _get_available_memory(target_device, loaded_model)
            if target_device and memory is None
            else (_parse_memory(memory), "specified")
        )
        dtype = dtype or getattr(loaded_model, "dtype", None) or config.dtype or torch.float32
        dtype = resolve_dtype(dtype, target_device)
        model = build_meta_model(config, dtype, attention or config._attn_implementation)
        lengths = _list_table_lengths(get_max_positions(config) or 16 * _DEFAULT_LENGTH)
        with create_progress_bar("Planning", len(lengths) + 1, "lengths", progress) as bar:
            planner = _CapacityPlanner(
                config, model, target_device, budget_bytes, new_tokens, cache, padded, bar
            )
            planner.build_memory_model(2, padded)  # fails fast for a model that loops over every token
            if length is None:
                length = (
                    _find_max_length(planner.get_capacity, sequences, max_length)
                    if sequences
                    else min(_DEFAULT_LENGTH, max_length)
                )
            capacities = [planner.get_capacity(n) for n in sorted({*lengths, length})]
            sequences_if_padded = planner.count_padded_sequences(length)
        return GenerationPlan(
            f"{config.model_type} in {format_dtype(dtype)}",
            f"{format_architecture(config)}; {cache} cache, {model.config._attn_implementation} attention",
            budget_bytes,
            source,
            sum(planner.weight_sizes),
            planner.get_capacity(length),
            capacities,
            sequences,
            sequences_if_padded,
        )


class _CapacityPlanner:
    """Computes how many sequences of each length fit in `budget_bytes`, and advances `progress_bar`.

    `model` is on the meta device. See `plan_generation` for the other arguments.
    """

    def __init__(
        self,
        config: Any,
        model: Any,
        device: torch.device | None,
        budget_bytes: int,
        new_tokens: int,
        cache: str,
        padded: bool,
        progress_bar: Any,
    ) -> None:
        self._config, self._budget_bytes, self._new_tokens = config, budget_bytes, new_tokens
        self._is_static, self._padded, self._progress_bar = cache == "static", padded, progress_bar
        self.weight_sizes = [tensor.nbytes for tensor in chain(model.parameters(), model.buffers())]
        self._tracer = AllocationTracer(model, device)
        self._fixed_sizes = [*self.weight_sizes, *_list_workspace_sizes(device)]
        self._on_gpu = device is None or device.type == "cuda"
        self._capacities: dict[int, LengthCapacity] = {}  # by length

    def build_memory_model(self, length: int, padded: bool) -> MemoryModel:
        """Trace generation at `length`, or raise `ValueError` if the architecture is not supported."""
        new_count = min(self._new_tokens, length - 1)
        try:
            memory_model = MemoryModel(
                self._tracer, self._fixed_sizes, length - new_count, new_count, self._is_static, padded
            )
        except Exception as error:  # such as an operator whose shapes depend on values
            raise create_unsupported_error(
                self._config, f"it does not run without weights ({format_single_line(error)})"
            ) from error
        if not memory_model.cache_bytes:
            raise create_unsupported_error(self._config, "it has no KV cache")
        return memory_model

    def get_capacity(self, length: int) -> LengthCapacity:
        if length not in self._capacities:
            self._capacities[length] = self._compute_capacity(length)
        return self._capacities[length]

    def count_padded_sequences(self, length: int) -> int:
        """Return how many sequences of `length` fit if they need attention masks."""
        count = self.get_capacity(length).sequences
        if self._padded:
            return count
        return self.build_memory_model(length, True).find_max_sequences(
            self._budget_bytes, self._on_gpu, count
        )

    def _compute_capacity(self, length: int) -> LengthCapacity:
        memory_model = self.build_memory_model(length, self._padded)
        bar = self._progress_bar
        max_sequences = memory_model.find_max_sequences(self._budget_bytes, self._on_gpu)
        bar.total = max(bar.total or 0, bar.n + 1)
        bar.update()
        return LengthCapacity(
            length,
            min(self._new_tokens, length - 1),
            max_sequences,
            memory_model.cache_bytes,
            memory_model.compute_peak_bytes(max(1, max_sequences)),
            memory_model,
        )


def _list_table_lengths(max_length: int) -> list[int]:
    """Return a geometric series of lengths, descending from `max_length`."""
    max_length = min(max_length, _MAX_LENGTH)
    ratio = 2 if max_length <= _MIN_TABLE_LENGTH * 2**_MAX_TABLE_ROWS else 4
    return [n for n in (max_length // ratio**i for i in range(_MAX_TABLE_ROWS)) if n >= _MIN_TABLE_LENGTH]


def _find_max_length(
    compute_capacity: Callable[[int], LengthCapacity], sequences: int, max_length: int
) -> int:
    """Return the maximum length at which `sequences` fit, to within 2%, or 2 if none does."""
    lengths = [2]
    while lengths[-1] < max_length:
        lengths.append(min(max_length, lengths[-1] + max(1, lengths[-1] // 50)))
    return lengths[
        max(0, bisect_left(lengths, True, key=lambda n: compute_capacity(n).sequences < sequences) - 1)
    ]


def _resolve_device(
    device: torch.device | str | None, loaded_model: Any, memory: object
) -> torch.device | None:
    """Return the device to plan for, or None for a generic CUDA GPU on a machine that has none."""
    if device is None:
        on_gpu = loaded_model is not None and loaded_model.device.type == "cuda"
        if not torch.cuda.is_available():
            return torch.device("cpu") if memory is None else None
        device = loaded_model.device if on_gpu else "cuda"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device is {str(device)!r}, but must be cpu, cuda or cuda:N.")
    resolved = torch.device(device)
    if resolved.type == "cpu":
        return resolved
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {resolved}, which does not exist. To plan for another GPU, pass only memory=."
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def _get_available_memory(device: torch.device, loaded_model: Any) -> tuple[int, str]:
    """Return the bytes available for weights and generation, and a label for their source.

    The weights of `loaded_model` count as available, because the plan includes them.
    """
    tensors = chain(loaded_model.parameters(), loaded_model.buffers()) if loaded_model is not None else ()
    loaded_bytes = sum(tensor.nbytes for tensor in tensors if tensor.device == device)
    if device.type == "cpu":
        used, total = hardware.get_ram_bytes()
        return total - used + loaded_bytes, "of RAM"
    free, total = torch.cuda.mem_get_info(device)
    allowed_bytes = int(total * torch.cuda.get_per_process_memory_fraction(device))
    usable_bytes = min(allowed_bytes, free - _KERNELS_BYTES + torch.cuda.memory_reserved(device))
    stats = torch.cuda.memory_stats(device)
    occupied_bytes = sum(
        stats.get(f"{kind}_bytes.all.current", 0) for kind in ("allocated", "inactive_split")
    )
    return max(0, usable_bytes - occupied_bytes + loaded_bytes), f"on {torch.cuda.get_device_name(device)}"


def _parse_memory(memory: object) -> int:
    value = parse_size(memory) if isinstance(memory, str) else memory
    if not isinstance(value, Real) or not isfinite(value) or not _MIB <= float(value) <= 2**50:
        raise ValueError(f"memory is {memory!r}, but must be at least 1 MiB, in bytes or like '24GiB'.")
    return int(float(value))


def _list_workspace_sizes(device: torch.device | None) -> list[int]:
    """Return the sizes of the cuBLAS and cuBLASLt workspaces, in bytes."""
    if device is not None and device.type == "cpu":
        return []
    return [
        32 * _MIB if device is None or torch.cuda.get_device_capability(device)[0] >= 9 else 8 * _MIB,
        _MIB,
    ]
