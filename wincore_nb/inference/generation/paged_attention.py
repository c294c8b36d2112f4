"""Runs generation on transformers' paged KV cache with continuous batching."""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import suppress
from math import gcd
from threading import Thread
from time import perf_counter
from typing import Any

import torch

from wincore_nb._torch import rng_state
from wincore_nb._utils.integers import ceil_div
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.benchmarking.timer import select_device
from wincore_nb.inference.errors import BackendError
from wincore_nb.inference.generation.models import import_transformers
from wincore_nb.inference.generation.runners import GenerationOutput, GenerationRunner, count_storage_bytes
from wincore_nb.inference.generation.workload import Workload, copy_settings

_PAGE_TOKENS, _FLASH_PAGE_TOKENS = 32, 256
_MAX_BATCH_TOKENS = 2048
_IGNORED_SETTINGS = "min_new_tokens", "min_length", "stop_strings", "max_time"


class PagedRunner(GenerationRunner):
    """Generates with continuous batching, in which a request joins the batch as soon as another ends.

    The manager's thread keeps running between calls, because stopping it triggers a garbage collection
    that takes longer than most calls.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._attention = model.config._attn_implementation
        self._manager: Any = None
        self._capacity: tuple[Any, int, int] = None, 0, 0  # the manager's settings, slots and length

    def run(self, workload: Workload, settings: Any, timed: bool = False, **options: Any) -> GenerationOutput:
        active_settings, slots, max_length = self._capacity
        if (
            settings is not active_settings
            or workload.slots > slots
            or workload.get_max_length() > max_length
        ):
            self._start_manager(workload, settings)
        try:
            return self._serve_requests(workload)
        except BaseException:
            self.close()  # otherwise the thread would continue with the abandoned requests
            raise

    @defer_interrupts()
    def close(self) -> None:
        if self._manager is not None:
            self._finalizer()
        self._manager, self._capacity = None, (None, 0, 0)

    def _serve_requests(self, workload: Workload) -> GenerationOutput:
        manager, started_s = self._manager, perf_counter()
        request_ids = [
            manager.add_request(prompt, max_new_tokens=length, record_timestamps=True)
            for prompt, length in zip(workload.prompts, workload.lengths, strict=True)
        ]
        results: dict[str, Any] = {}
        while len(results) < len(request_ids):
            result = manager.get_result(timeout=0.1)
            if result is not None and result.error:
                raise RuntimeError(result.error)
            if result is not None:
                results[result.request_id] = result
            elif not manager.is_running():
                raise RuntimeError(
                    f"the generation thread exited: {manager.background_thread_status.fatal_error}"
                )
        return GenerationOutput(
            [results[request_id].generated_tokens for request_id in request_ids],
            [[time - started_s for time in results[request_id].timestamps] for request_id in request_ids],
            count_storage_bytes([manager.batch_processor.cache]),
        )

    def _start_manager(self, workload: Workload, settings: Any) -> None:
        """Start a continuous batching manager with a cache that is just large enough for `workload`."""
        self.close()
        _reject_ignored_settings(self.model, settings)
        fields = import_transformers().ContinuousBatchingConfig.__dataclass_fields__
        page_tokens = _FLASH_PAGE_TOKENS if "flash" in self._attention else _PAGE_TOKENS
        page_count = ceil_div(workload.get_max_length(), page_tokens)
        total_pages = workload.slots * page_count
        # The supported transformers versions differ in these fields: 5.17 has `block_size`, not `page_size`.
        blocks_per_page = 1 if "page_size" in fields else _count_layer_groups(self.model)
        options = {
            "page_size" if "page_size" in fields else "block_size": page_tokens,
            # The default takes nearly all free memory, so the cache size would not show the requirement.
            "num_blocks": total_pages * blocks_per_page,
            "max_batch_tokens": max(workload.slots, min(_MAX_BATCH_TOKENS, total_pages * page_tokens)),
            "max_requests_per_batch": workload.slots,
            "safety_margin": 0.0,
            "allow_block_sharing": False,  # a repeated prompt would skip its prefill
            "use_cuda_graph": None if self.model.device.type == "cuda" else False,
        }
        if "auto_switch_to_flash" in fields:  # switching may download a kernel
            options["auto_switch_to_flash"] = False
        else:
            self.model.set_attn_implementation(f"paged|{self._attention}")
        config = import_transformers().ContinuousBatchingConfig(**options)
        if torch.cuda.is_available():
            torch.cuda.init()  # the manager seeds all GPUs, whose RNG state is saved only once initialized
        try:
            with (
                select_device(self.model.device),
                rng_state.preserve_rng_state(),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                manager = self.model.init_continuous_batching(copy_settings(settings), config)
                manager.warmup()
        except (AttributeError, TypeError, ValueError) as error:  # raised for unsupported models
            name = type(self.model).__name__
            raise BackendError(f"transformers' paged cache does not support {name} ({error})") from error
        self._manager, self._finalizer = manager, weakref.finalize(self, _stop_manager, manager)
        _call_in_daemon_thread(manager.start)
        self._capacity = settings, workload.slots, page_count * page_tokens


def _count_layer_groups(model: Any) -> int:
    """Return the number of equal-sized groups of same-type layers.

    In transformers 5.17 each cache block belongs to one such group.
    """
    type_counts = Counter(getattr(model.config.get_text_config(), "layer_types", None) or [""])
    return type_counts.total() // gcd(*type_counts.values())


def _reject_ignored_settings(model: Any, settings: Any) -> None:
    """Raise `BackendError` if continuous batching would silently ignore one of `settings`."""
    prepared = copy_settings(settings)
    model._prepare_special_tokens(prepared, device=model.device)
    ignored = [name for name in _IGNORED_SETTINGS if getattr(settings, name)] or [
        type(processor).__name__
        for processor in model._get_logits_processor(prepared, input_ids_seq_length=1, device=model.device)
        if not getattr(processor, "supports_continuous_batching", False)
    ]
    if ignored:
        raise BackendError(f"transformers' paged cache would ignore the setting {ignored[0]}")


def _call_in_daemon_thread(start: Any) -> None:
    """Call `start` in a daemon thread, so that threads it starts are daemons and cannot block exit."""
    starter = Thread(target=start, daemon=True)
    starter.start()
    starter.join()


def _stop_manager(manager: Any) -> None:
    with suppress(RuntimeError):  # a finalizer may run on the manager's thread, which cannot join itself
        manager.stop(hard_stop=True)
