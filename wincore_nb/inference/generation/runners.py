"""Runs transformers' `generate` with a dynamic cache, a static cache or a draft model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from inspect import signature
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb._utils.environment import replace_environment_variables
from wincore_nb._utils.integers import round_up
from wincore_nb.benchmarking.timer import select_device
from wincore_nb.inference.errors import BackendError
from wincore_nb.inference.generation.models import get_max_positions, import_transformers
from wincore_nb.inference.generation.workload import Tokens, Workload, pad_rows

_CACHE_LENGTH_STEP = 64
_MAX_COMPILATIONS = 256


@dataclass
class GenerationOutput:
    """The tokens and measurements from one run of a workload.

    Attributes:
        tokens: The new tokens of each request.
        arrivals_s: For each request, the time from the start of the run to each new token.
        cache_bytes: The maximum KV cache size, or None if unknown.
        drafted: The number of tokens that the draft model proposed.
        accepted: The number of those that the model accepted.
    """

    tokens: Tokens = field(default_factory=list)
    arrivals_s: list[list[float]] = field(default_factory=list)
    cache_bytes: int | None = None
    drafted: int = 0
    accepted: int = 0


def count_storage_bytes(objects: Iterable[Any]) -> int:
    """Return the storage size of the tensors in `objects`, excluding integer counters."""
    tensors = list_tensors(list(objects))
    storages = [t.untyped_storage() for t in tensors if t.is_floating_point() or t.dtype == torch.uint8]
    return sum({(s.device, s.data_ptr()): s.nbytes() for s in storages}.values())


class _TokenTimer:
    """A transformers streamer that records when tokens arrive. Its first `put` is the prompt."""

    def __init__(self, started_s: float) -> None:
        self._started_s = started_s
        self._arrivals: list[tuple[float, int]] = []

    def put(self, tokens: Tensor) -> None:
        self._arrivals.append((perf_counter(), tokens.shape[1] if tokens.ndim == 2 else 1))

    def end(self) -> None:
        pass

    def list_arrival_times(self) -> list[float]:
        return [time - self._started_s for time, count in self._arrivals[1:] for _ in range(count)]


class GenerationRunner:
    """Generates in fixed batches with a dynamic KV cache, and is the base class of the other runners.

    Args:
        model: A copy of the user's model, which the runner may modify.
        create_context: Returns a context manager that surrounds each `generate` call.
    """

    note = ""  # shown with the backend's results

    def __init__(
        self, model: Any, create_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.model, self._create_context = model, create_context

    def run(self, workload: Workload, settings: Any, timed: bool = False, **options: Any) -> GenerationOutput:
        """Generate the tokens of all requests.

        Args:
            workload: The requests.
            settings: A complete `GenerationConfig`.
            timed: Whether to record token times and cache statistics, which synchronizes with the GPU.
            **options: Further arguments of `generate`.
        """
        result, started_s = GenerationOutput(), perf_counter()
        self.model.generation_config = settings
        for batch in workload.iter_batches(self._get_batch_size(workload)):
            ids, mask = pad_rows(batch.prompts, settings, self.model.device)
            token_timer = _TokenTimer(started_s) if timed else None
            with select_device(self.model.device), self._create_context():
                output = self.model.generate(
                    ids,
                    attention_mask=mask,
                    max_new_tokens=max(batch.lengths),
                    return_dict_in_generate=timed,
                    streamer=token_timer,
                    **self._prepare_batch(batch),
                    **options,
                )
            rows = (output.sequences if timed else output)[:, ids.shape[1] :].tolist()
            result.tokens += [row[:length] for row, length in zip(rows, batch.lengths, strict=True)]
            if token_timer:
                arrivals_s = token_timer.list_arrival_times()
                result.arrivals_s += [arrivals_s[:length] for length in batch.lengths]
                self._record_statistics(result, output, len(rows[0]))
            del output  # free this batch's cache before the next batch allocates one
        return result

    def close(self) -> None:
        """Stop the runner's background thread, if it has one."""

    def _get_batch_size(self, workload: Workload) -> int:
        return workload.slots

    def _prepare_batch(self, batch: Workload) -> dict[str, Any]:
        """Reset any per-batch state, and return additional arguments of `generate`."""
        return {}

    def _record_statistics(self, result: GenerationOutput, output: Any, new_tokens: int) -> None:
        """Update `result` with the statistics of one `generate` call that returned `output`."""
        if (cache_bytes := _count_cache_bytes(output)) is not None:
            result.cache_bytes = max(result.cache_bytes or 0, cache_bytes)


def _count_cache_bytes(*outputs: Any) -> int | None:
    caches = [
        value
        for output in outputs
        for value in output.values()
        if isinstance(value, import_transformers().Cache)
    ]
    return count_storage_bytes(layer for cache in caches for layer in cache.layers) if caches else None


class StaticCacheRunner(GenerationRunner):
    """Generates with a static KV cache, and compiles the decoding step if given a `compile_config`.

    The cache is reused for every batch that fits it, because a CUDA graph records its addresses.
    """

    def __init__(self, model: Any, compile_config: Any = None) -> None:
        super().__init__(model, _increase_recompile_limit if compile_config else nullcontext)
        self._compile_config = compile_config
        self._cache: Any = None
        self._shape = 0, 0  # the cache's batch size and length
        parameters = signature(model.forward).parameters
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    @torch.inference_mode(False)  # a cache created in that mode could not be updated outside it
    def run(self, workload: Workload, settings: Any, timed: bool = False, **options: Any) -> GenerationOutput:
        if not self._compile_config:
            return super().run(workload, settings, timed, disable_compile=True, **options)
        skips = private_api.dynamo_counters["inductor"]["cudagraph_skips"]
        options |= {"disable_compile": False, "compile_config": self._compile_config}
        result = super().run(workload, settings, timed, **options)
        if not hasattr(self.model, "_compiled_call"):
            raise BackendError("transformers cannot compile this architecture, quantization or offloading")
        if private_api.dynamo_counters["inductor"]["cudagraph_skips"] > skips:
            self.note = "torch ran part of the model without CUDA graphs"
        return result

    def _prepare_batch(self, batch: Workload) -> dict[str, Any]:
        if batch.slots == self._shape[0] and batch.get_max_length() <= self._shape[1]:
            self._cache.reset()
        else:
            length = round_up(batch.get_max_length(), _CACHE_LENGTH_STEP)
            self._shape = batch.slots, min(length, get_max_positions(self.model.config) or length)
            self._cache = import_transformers().StaticCache(
                config=self.model.config, max_cache_len=self._shape[1]
            )
        return {self._cache_keyword: self._cache}


@contextmanager
def _increase_recompile_limit() -> Iterator[None]:
    """Raise Dynamo's recompilation limit, and restore `TOKENIZERS_PARALLELISM` on exit.

    All models of one class share the default limit of 8 compilations, after which they silently run
    eagerly.
    """
    previous = os.environ.get("TOKENIZERS_PARALLELISM")  # generate sets it
    try:
        with private_api.dynamo_config.patch(cache_size_limit=_MAX_COMPILATIONS):
            yield
    finally:
        replace_environment_variables({"TOKENIZERS_PARALLELISM": previous})


class SpeculativeRunner(GenerationRunner):
    """Generates with speculative decoding, and counts proposed and accepted tokens from forward passes.

    Each pass of the draft proposes one token. Each pass of the model yields the accepted tokens plus
    one.
    """

    def __init__(self, model: Any, draft: Any) -> None:
        super().__init__(model)
        self._draft, self._initial_draft_length = draft, draft.generation_config.num_assistant_tokens
        self._passes = passes = {"model": 0, "draft": 0}
        self._last_outputs: dict[str, Any] = {}
        last_outputs = self._last_outputs

        def count_pass(module: Any, arguments: Any, output: Any) -> None:
            passes[name := "draft" if module is draft else "model"] += 1
            last_outputs[name] = output

        model.register_forward_hook(count_pass)
        draft.register_forward_hook(count_pass)

    def run(self, workload: Workload, settings: Any, timed: bool = False, **options: Any) -> GenerationOutput:
        workload.validate_for_model(self._draft, "the draft")
        self.note = "processes one prompt at a time" if workload.slots > 1 else ""
        try:
            return super().run(workload, settings, timed, **options)
        finally:
            self._last_outputs.clear()

    def _get_batch_size(self, workload: Workload) -> int:
        return 1

    def _prepare_batch(self, batch: Workload) -> dict[str, Any]:
        self._passes.update(model=0, draft=0)
        # The "heuristic" schedule modifies this value during generation.
        self._draft.generation_config.num_assistant_tokens = self._initial_draft_length
        return {"assistant_model": self._draft}

    def _record_statistics(self, result: GenerationOutput, output: Any, new_tokens: int) -> None:
        result.drafted += self._passes["draft"]
        result.accepted += new_tokens - self._passes["model"]
        result.cache_bytes = max(
            result.cache_bytes or 0, _count_cache_bytes(*self._last_outputs.values()) or 0
        )
