"""Runs an ONNX file with ONNX Runtime Web in the notebook's page, on torch tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from wincore_nb.benchmarking.timer import Timing
from wincore_nb.inference.browser.web_runtime import WebRuntimeFiles
from wincore_nb.inference.errors import BackendError, BackendUnavailableError, format_single_line
from wincore_nb.inference.onnx_sessions import find_executing_provider
from wincore_nb.inference.tensor_metadata import GraphTensor, validate_graph_inputs
from wincore_nb.results.formatting import format_dtype
from wincore_nb.views.page_worker import PageConnectionError, PageScriptError, PageWorker

_DTYPE_NAMES = ("float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES}
_MAX_TIMING_S = 120.0  # well within the timeout of a call to the page
# A user agent also lists the browsers that it derives from, so the order matters.
_BROWSER_NAMES = {"Edg": "Edge", "Firefox": "Firefox", "Chrome": "Chrome", "Version": "Safari"}


class OnnxWorker:
    """Starts onnx_worker.js in `page_worker`, and reports its failures as `BackendError`."""

    def __init__(self, page_worker: PageWorker) -> None:
        self._page_worker = page_worker
        with _convert_page_errors():
            page_worker.start_script("onnx_worker.js")

    def call_method(self, method: str, payload: bytes = b"", **options: Any) -> tuple[Any, bytes]:
        """See `PageWorker.call_method`."""
        with _convert_page_errors():
            return self._page_worker.call_method(method, payload, **options)


@contextmanager
def _convert_page_errors() -> Iterator[None]:
    try:
        yield
    except PageConnectionError as error:
        raise BackendUnavailableError("no browser", str(error)) from error
    except PageScriptError as error:
        raise BackendError(f"ONNX Runtime Web failed. {format_single_line(error)}") from error


class BrowserSession:
    """An ONNX Runtime Web session. The constructor sends the files to `worker`, and loads them.

    Args:
        worker: A worker that has no session yet.
        provider: "wasm" or "webgpu".
        runtime: The runtime's files for `provider`.
        file: The ONNX file.
        external_files: Its external weights, by the relative paths that it stores.

    Attributes:
        inputs: The descriptions of the file's inputs.
        outputs: The descriptions of the file's outputs.
        load_s: The time to initialize the runtime and create the session, from files in memory.
        ran_on: The providers that execute the nodes, such as "webgpu, cpu".
        notes: Descriptions of any fallback to the CPU.
        environment: The runtime's version and the browser's.
    """

    def __init__(
        self,
        worker: OnnxWorker,
        provider: str,
        runtime: WebRuntimeFiles,
        file: Path,
        external_files: Mapping[str, Path],
    ) -> None:
        self._worker = worker
        files = runtime._asdict() | {"model": file}
        files |= {f"external/{location}": path for location, path in external_files.items()}
        for name, path in files.items():
            worker.call_method("addFile", path.read_bytes(), name=name)
        info, _ = worker.call_method("createSession", provider=provider, externalPaths=list(external_files))
        self.inputs = [_parse_graph_tensor(metadata) for metadata in info["inputs"]]
        self.outputs = [_parse_graph_tensor(metadata) for metadata in info["outputs"]]
        self.load_s: float = info["loadMs"] / 1000
        self.ran_on, self.notes = find_webgpu_providers(info["log"]) if info["log"] else (provider, [])
        self.environment = f"ONNX Runtime Web {info['version']} in {get_browser_name(info['userAgent'])}"

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        descriptions, payload = self._call_with_inputs("run", tensors)
        outputs, offset = [], 0
        for description in descriptions:
            output = torch.empty(description["shape"], dtype=_DTYPES[description["dtype"]], device="cpu")
            _view_bytes(output)[:] = memoryview(payload)[offset : offset + output.nbytes]
            outputs.append(output)
            offset += output.nbytes
        return outputs

    def time_first_call(self, tensors: Sequence[Tensor]) -> float:
        """Return the duration of one call in seconds. The first includes the compilation of shaders."""
        return float(self._call_with_inputs("timeFirstCall", tensors)[0] / 1000)

    def measure_latency(
        self, tensors: Sequence[Tensor], duration_s: float, max_duration_s: float, target_count: int
    ) -> Timing:
        """Time calls in the page for `duration_s`, or up to `max_duration_s` to reach `target_count` samples.

        Calls that are too short for the browser's timer are timed in groups, and then `p99_s` is NaN.
        """
        samples, _ = self._call_with_inputs(
            "measureLatency",
            tensors,
            durationMs=1000 * min(duration_s, _MAX_TIMING_S),
            maxDurationMs=1000 * min(max_duration_s, _MAX_TIMING_S),
            targetCount=target_count,
        )
        call_counts = [sample["callCount"] for sample in samples]
        timing = Timing.from_samples([sample["meanMs"] / 1000 for sample in samples])
        p99_s = timing.p99_s if median(call_counts) == 1 else math.nan
        return replace(timing, call_count=sum(call_counts), p99_s=p99_s)

    def _call_with_inputs(self, method: str, tensors: Sequence[Tensor], **options: Any) -> tuple[Any, bytes]:
        validate_graph_inputs(self.inputs, tensors)
        descriptions = [
            {
                "name": graph_input.name,
                "dtype": format_dtype(tensor.dtype),
                "shape": list(tensor.shape),
                "byteCount": tensor.nbytes,
            }
            for graph_input, tensor in zip(self.inputs, tensors, strict=True)
        ]
        payload = b"".join(_view_bytes(tensor.detach().cpu().contiguous()) for tensor in tensors)
        return self._worker.call_method(method, payload, tensors=descriptions, **options)


def _view_bytes(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor."""
    return tensor.numpy().reshape(-1).view("uint8").data


def _parse_graph_tensor(metadata: Mapping[str, Any]) -> GraphTensor:
    if (type_name := metadata.get("type", "sequence or map")) not in _DTYPES:
        raise BackendError(f"Input or output {metadata['name']} has the unsupported type {type_name}.")
    return GraphTensor(metadata["name"], _DTYPES[type_name], metadata["shape"])


def find_webgpu_providers(log: Sequence[str]) -> tuple[str, list[str]]:
    """Return the providers that execute the nodes of a WebGPU session, and notes on any fallback.

    `log` is the session's verbose log. It lists each provider's nodes, unless one provider has them all.
    """
    nodes, provider = [], ""
    for line in log:
        message = line.partition("VerifyEachNodeIsAssignedToAnEp]")[2].strip()
        if match := re.match(r"(All nodes|Node\(s\)) placed on \[(\w+)\]", message):
            provider = match[2]
            nodes += [{"provider": provider}] if match[1] == "All nodes" else []
        elif match := re.match(r"(\w+) \(", message):
            nodes.append({"provider": provider, "op_name": match[1]})
    if not nodes:
        return "unknown", ["The runtime did not report which provider executes the model."]
    return find_executing_provider("webgpu", ["webgpu", "cpu"], [{"args": node} for node in nodes])


def get_browser_name(user_agent: str) -> str:
    """Return the browser and its major version, such as "Firefox 150"."""
    for token, name in _BROWSER_NAMES.items():
        if match := re.search(rf"{token}/(\d+)", user_agent):
            return f"{name} {match[1]}"
    return "an unknown browser"
