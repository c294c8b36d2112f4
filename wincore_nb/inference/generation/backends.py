"""Defines the generation backends, each of which configures a feature of transformers or torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.inference.errors import BackendError
from wincore_nb.inference.generation.configs import list_window_sizes
from wincore_nb.inference.generation.models import copy_sharing_weights, import_transformers
from wincore_nb.inference.generation.paged_attention import PagedRunner
from wincore_nb.inference.generation.runners import GenerationRunner, SpeculativeRunner, StaticCacheRunner
from wincore_nb.inference.quantization import quantize_model

BASELINE, CONTINUOUS, FIXED_BATCHES = "dynamic", "continuous", "fixed batches"


@dataclass(frozen=True)
class BackendContext:
    """The inputs from which a backend's runner is created.

    Attributes:
        model: The user's model.
        draft: The draft model for speculative decoding.
        is_explicit: Whether the user listed the backends, as opposed to using the default.
    """

    model: Any
    draft: Any = None
    is_explicit: bool = False


def _require_gpu(context: BackendContext) -> None:
    if context.model.device.type != "cuda":
        raise BackendError("requires a CUDA GPU")


def _skip_default_cpu_compile(context: BackendContext) -> None:
    if context.model.device.type == "cpu" and not context.is_explicit:
        raise BackendError("compilation is slow on the CPU, so it runs only if listed in backends")


def _create_compiled_runner(context: BackendContext) -> GenerationRunner:
    _skip_default_cpu_compile(context)
    mode = "reduce-overhead" if context.model.device.type == "cuda" else "default"
    config = import_transformers().CompileConfig(mode=mode)
    config._compile_all_devices = True
    return StaticCacheRunner(copy_sharing_weights(context.model), config)


def _create_graph_runner(context: BackendContext) -> GenerationRunner:
    _require_gpu(context)
    if list_window_sizes(context.model.config):
        raise BackendError("a sliding window would need a graph for each position")
    # With dynamic shapes, the cudagraphs backend would replay one graph for all sizes, giving wrong output.
    return StaticCacheRunner(
        copy_sharing_weights(context.model),
        import_transformers().CompileConfig(backend="cudagraphs", mode=None, dynamic=False),
    )


def _create_speculative_runner(context: BackendContext) -> GenerationRunner:
    if context.draft is None:
        raise BackendError("requires a draft model")
    return SpeculativeRunner(copy_sharing_weights(context.model), copy_sharing_weights(context.draft))


def _copy_with_attention(name: str, context: BackendContext) -> Any:
    """Return a copy of the model that uses the attention implementation `name`."""
    model = copy_sharing_weights(context.model)
    try:
        model.set_attn_implementation(name)
    except ValueError:
        raise BackendError(f"{type(model).__name__} does not support {name}") from None
    if model.config._attn_implementation != name:
        raise BackendError(f"{type(model).__name__} cannot change its attention after loading")
    return model


def _create_attention_runner(name: str, context: BackendContext) -> GenerationRunner:
    model = _copy_with_attention(name, context)
    if name == "flex_attention":
        _skip_default_cpu_compile(context)
    return GenerationRunner(model)


def _create_flash_runner(version: int, context: BackendContext) -> GenerationRunner:
    _require_gpu(context)
    is_installed = getattr(import_transformers().utils, f"is_flash_attn_{version}_available")
    if not is_installed():  # otherwise transformers would download a kernel
        build = "build the hopper directory of Dao-AILab/flash-attention"
        install = format_pip_command("install flash-attn --no-build-isolation") if version == 2 else build
        raise BackendError(f"not installed: {install}")
    return _create_attention_runner(f"flash_attention_{version}", context)


def _create_sdpa_runner(kernel: SDPBackend, context: BackendContext) -> GenerationRunner:
    """Create a runner that restricts scaled dot-product attention to `kernel`."""
    if kernel in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        _require_gpu(context)
    return GenerationRunner(_copy_with_attention("sdpa", context), partial(sdpa_kernel, kernel))


type RunnerFactory = Callable[[BackendContext], GenerationRunner]

_ATTENTION_RUNNER_FACTORIES: dict[str, RunnerFactory] = {
    "eager-attention": partial(_create_attention_runner, "eager"),
    "sdpa": partial(_create_attention_runner, "sdpa"),
    "sdpa-flash": partial(_create_sdpa_runner, SDPBackend.FLASH_ATTENTION),
    "sdpa-efficient": partial(_create_sdpa_runner, SDPBackend.EFFICIENT_ATTENTION),
    "sdpa-cudnn": partial(_create_sdpa_runner, SDPBackend.CUDNN_ATTENTION),
    "sdpa-math": partial(_create_sdpa_runner, SDPBackend.MATH),
    "flex": partial(_create_attention_runner, "flex_attention"),
    "flash-2": partial(_create_flash_runner, 2),
    "flash-3": partial(_create_flash_runner, 3),
}
RUNNER_FACTORIES: dict[str, RunnerFactory] = {
    BASELINE: lambda context: GenerationRunner(copy_sharing_weights(context.model)),
    "static": lambda context: StaticCacheRunner(copy_sharing_weights(context.model)),
    "cuda-graphs": _create_graph_runner,
    "compile": _create_compiled_runner,
    "paged": lambda context: PagedRunner(copy_sharing_weights(context.model)),
    "speculative": _create_speculative_runner,
    "int8": lambda context: GenerationRunner(quantize_model(copy_sharing_weights(context.model))),
    **_ATTENTION_RUNNER_FACTORIES,
    CONTINUOUS: lambda context: PagedRunner(copy_sharing_weights(context.model)),
}
_BACKENDS_BY_ATTENTION = {"eager": "eager-attention", "sdpa": "sdpa", "flex_attention": "flex"}
_BACKENDS_BY_ATTENTION |= {"flash_attention_2": "flash-2", "flash_attention_3": "flash-3"}
_ALIASES = {
    "quantised": ["int8"],
    "quantized": ["int8"],
    "eager": [BASELINE],
    "attention": list(_ATTENTION_RUNNER_FACTORIES),
}


def resolve_backend_names(backends: str | Sequence[str] | None, model: Any) -> list[str]:
    """Return the backends to run, starting with the baseline, or raise `ValueError`.

    The backend for the model's current attention implementation is omitted, because it equals the
    baseline.
    """
    requested = list(RUNNER_FACTORIES) if backends is None else backends
    requested = requested.replace(",", " ").split() if isinstance(requested, str) else requested
    names = [name for alias in requested for name in _ALIASES.get(alias, [alias])]
    if unknown := [name for name in names if name not in RUNNER_FACTORIES]:
        raise ValueError(
            f"Unknown backend {unknown[0]!r}. Choose from {', '.join(RUNNER_FACTORIES)}, attention."
        )
    baseline_attention = _BACKENDS_BY_ATTENTION.get(model.config._attn_implementation)
    return [name for name in dict.fromkeys([BASELINE, *names]) if name != baseline_attention]
