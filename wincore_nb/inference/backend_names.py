"""Parses backend names: `eager`, an ONNX Runtime or browser provider, or transforms joined by `+`."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

import torch

from wincore_nb.precision.devices import get_device_capabilities, get_half_support

_WEIGHT_FORMATS = ("fp16", "bf16", "int8")
_TRANSFORMS = (*_WEIGHT_FORMATS, "compile", "cuda-graphs")
BROWSER_NAMES = ("browser-wasm", "browser-webgpu")
_SINGLE_NAMES = ("eager", "onnx", "browser", *BROWSER_NAMES)
_ALIASES = {
    "fp16": "half float16",
    "bf16": "bfloat16",
    "int8": "quantised quantized",
    "compile": "compiled torch.compile inductor",
    "cuda-graphs": "cudagraphs cudagraph cuda-graph graphs",
    "onnx": "onnxruntime ort",
    "onnx-tensorrt": "tensorrt",
}
_NAMES_BY_ALIAS = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


def get_default_names(device: torch.device) -> list[str]:
    """Return the backends that are compared on `device` by default."""
    if device.type != "cuda":
        return ["eager", "bf16", "int8", "onnx", "compile"]
    # Only fp16 is combined with graphs: it is as fast as bf16 and 8 times as precise, unless it overflows.
    names = ["eager", "fp16", "bf16", "int8", "cuda-graphs"]
    if get_half_support(get_device_capabilities(device)).half:
        return [*names, "fp16+cuda-graphs", "onnx", "compile", "fp16+compile+cuda-graphs"]
    return [*names, "onnx", "compile"]


def parse_backend_names(backends: str | Iterable[str]) -> list[str]:
    """Return the canonical names of `backends` without duplicates, or raise `ValueError`."""
    names = backends.split(",") if isinstance(backends, str) else list(backends)
    if not names:
        raise ValueError("backends is empty. Pass names such as eager,compile, or omit it.")
    return list(dict.fromkeys(map(_normalize_name, names)))


def _normalize_name(value: object) -> str:
    """Resolve aliases and sort the transforms, so that "graphs+half" becomes "fp16+cuda-graphs"."""
    parts = [part.strip().lower().replace("_", "-") for part in str(value).split("+")]
    transforms = {_NAMES_BY_ALIAS.get(part, part) for part in parts}
    if len(transforms) == 1 and ((name := min(transforms)) in _SINGLE_NAMES or name.startswith("onnx-")):
        return name
    if transforms <= set(_TRANSFORMS) and len(transforms & set(_WEIGHT_FORMATS)) < 2:
        return "+".join(transform for transform in _TRANSFORMS if transform in transforms)
    matches = get_close_matches(str(value), [*_SINGLE_NAMES, *_TRANSFORMS], 1) if len(parts) == 1 else []
    raise ValueError(
        f"Unknown backend {value!r}. {f'Did you mean {matches[0]}? ' if matches else ''}Use eager, onnx, a "
        "provider such as onnx-cuda, browser-wasm, browser-webgpu, or join with + any of compile, "
        "cuda-graphs and one of fp16, bf16, int8."
    )
