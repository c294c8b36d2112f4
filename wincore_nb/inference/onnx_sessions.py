"""Runs an ONNX file on one ONNX Runtime execution provider, with torch tensors as inputs and outputs."""

from __future__ import annotations

import ctypes
import io
import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.inference.errors import BackendError, format_error
from wincore_nb.inference.optional_dependencies import MissingDependencyError, import_optional
from wincore_nb.inference.tensor_metadata import GraphTensor, format_tensor_types, validate_graph_inputs
from wincore_nb.results.formatting import format_count, format_list

_PACKAGES = "onnx onnxruntime onnxscript"
_PLACEHOLDER = torch.empty(1, device="cpu")
_REMOTE_PROVIDERS = ("azure",)
_CUDA_PROVIDERS = ("cuda", "tensorrt")
_WHEEL_SUFFIXES = {"cuda": "gpu", "tensorrt": "gpu", "dml": "directml", "openvino": "openvino", "qnn": "qnn"}
# ONNX type name -> (TensorProto.DataType value, torch dtype)
_TENSOR_TYPES = {
    f"tensor({name})": (number, dtype)
    for name, number, dtype in (
        ("float", 1, torch.float32),
        ("uint8", 2, torch.uint8),
        ("int8", 3, torch.int8),
        ("int16", 5, torch.int16),
        ("int32", 6, torch.int32),
        ("int64", 7, torch.int64),
        ("bool", 9, torch.bool),
        ("float16", 10, torch.float16),
        ("double", 11, torch.float64),
        ("bfloat16", 16, torch.bfloat16),
    )
}
_ELEMENT_TYPES = {dtype: number for number, dtype in _TENSOR_TYPES.values()}


def _get_short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").lower()


def get_installed_providers() -> dict[str, str]:
    """Return the full names of the installed providers by short name, excluding remote ones."""
    providers = import_optional("onnxruntime", _PACKAGES).get_available_providers()
    return {
        _get_short_name(provider): provider
        for provider in providers
        if _get_short_name(provider) not in _REMOTE_PROVIDERS
    }


def resolve_provider(name: str) -> str:
    """Return the full name of the provider with the short name `name`.

    Raises:
        MissingDependencyError: The provider needs another build of onnxruntime.
        BackendError: The provider is remote or unknown.
    """
    if name in (installed := get_installed_providers()):
        return installed[name]
    if name in _REMOTE_PROVIDERS:
        raise BackendError(f"Provider {name!r} calls a remote service. Only local providers are compared.")
    if name not in _WHEEL_SUFFIXES:
        raise BackendError(f"Unknown ONNX Runtime provider {name!r}. Use one of: {', '.join(installed)}.")
    # All builds install the same Python package, so the current build must be uninstalled first.
    wheel = f"onnxruntime-{_WHEEL_SUFFIXES[name]}"
    # The extra adds cuRAND, which torch does not always install. torch's own cuDNN is reused.
    requirement = f'"{wheel}[cuda]"' if name in _CUDA_PROVIDERS else wheel
    commands = (
        f"{format_pip_command('uninstall -y onnxruntime')}\n{format_pip_command(f'install {requirement}')}"
    )
    hint = ". For TensorRT, also put NVIDIA's libraries on the path" if name in _CUDA_PROVIDERS else ""
    raise MissingDependencyError(f"{wheel} is not installed{hint}", commands)


def _preload_cuda_libraries(runtime: Any) -> list[str]:
    """Load NVIDIA's pip-installed libraries, which are not on the loader's path, and return the failures."""
    with redirect_stdout(io.StringIO()) as output:
        runtime.preload_dlls()
    return [line for line in output.getvalue().splitlines() if line.startswith("Failed to load")]


def _parse_graph_tensor(node_arg: Any) -> GraphTensor:
    if node_arg.type not in _TENSOR_TYPES:
        raise BackendError(f"Input or output {node_arg.name} has the unsupported type {node_arg.type}.")
    return GraphTensor(node_arg.name, _TENSOR_TYPES[node_arg.type][1], node_arg.shape)


class OnnxSession:
    """An ONNX Runtime session that takes and returns torch tensors.

    Profiling is enabled until `profile_first_call` is called, so call that before timing the session.

    Attributes:
        inputs: The descriptions of the file's inputs.
        outputs: The descriptions of the file's outputs.
        ran_on: The providers that execute the nodes, such as "cuda, cpu".
        notes: Descriptions of any fallback to another provider.
        working_bytes: The peak arena usage of one call, if ONNX Runtime reports it.
    """

    def __init__(self, file: Path, name: str, device: torch.device, optimize: bool = True) -> None:
        runtime = import_optional("onnxruntime", _PACKAGES)
        self._profile_directory = tempfile.TemporaryDirectory(
            prefix="wincore-onnx-", ignore_cleanup_errors=True
        )
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # fatal errors only
        options.intra_op_num_threads = torch.get_num_threads()
        # Otherwise its threads spin between calls, and compete with torch for CPU cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(self._profile_directory.name, "nodes"))
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        index = (device.index or 0) if device.type == "cuda" else 0
        names = dict.fromkeys([name, *(["cuda"] if name == "tensorrt" else []), "cpu"])
        providers = [
            (resolve_provider(n), {"device_id": index} if n in _CUDA_PROVIDERS else {}) for n in names
        ]
        self._preload_errors = _preload_cuda_libraries(runtime) if name in _CUDA_PROVIDERS else []
        try:
            self._session = runtime.InferenceSession(str(file), options, providers)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise BackendError(
                f"ONNX Runtime cannot load the file. {_format_runtime_error(error)}"
            ) from error
        self._session.disable_fallback()
        self.inputs = list(map(_parse_graph_tensor, self._session.get_inputs()))
        self.outputs = list(map(_parse_graph_tensor, self._session.get_outputs()))
        self._requested_provider = name
        self._loaded_providers = list(map(_get_short_name, self._session.get_providers()))
        uses_gpu_memory = device.type == "cuda" and self._loaded_providers[0] in _CUDA_PROVIDERS
        self._device = device if uses_gpu_memory else torch.device("cpu")  # of the bound inputs and outputs
        self.ran_on = self._loaded_providers[0]
        self.notes = list[str]()
        self.working_bytes: int | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        validate_graph_inputs(self.inputs, tensors)
        device_type, index = self._device.type, self._device.index or 0
        binding = self._session.io_binding()
        contiguous = [tensor.detach().to(self._device).contiguous() for tensor in tensors]
        for node_arg, tensor in zip(self.inputs, contiguous, strict=True):
            # ONNX Runtime rejects the null pointer of an empty tensor.
            address = tensor.data_ptr() or _PLACEHOLDER.data_ptr()
            element_type = _ELEMENT_TYPES[node_arg.dtype]
            binding.bind_input(node_arg.name, device_type, index, element_type, tuple(tensor.shape), address)
        for node_arg in self.outputs:
            binding.bind_output(node_arg.name, device_type, index)
        if device_type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # ONNX Runtime uses its own stream
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise BackendError(
                f"ONNX Runtime failed on {format_tensor_types(tensors)}. {_format_runtime_error(error)}"
            ) from error
        binding.synchronize_outputs()
        pairs = zip(self.outputs, binding.get_outputs(), strict=True)
        outputs = [
            copy_from_address(out.data_ptr(), out.shape(), node_arg.dtype, self._device)
            for node_arg, out in pairs
        ]
        if device_type == "cuda":
            # The copies must finish before ONNX Runtime frees its output buffers.
            torch.cuda.current_stream(self._device).synchronize()
        return outputs

    def profile_first_call(self, tensors: Sequence[Tensor]) -> None:
        """Run `tensors`, stop profiling, and set `ran_on`, `notes` and `working_bytes` from the profile."""
        try:
            self(tensors)
        finally:
            with self._profile_directory:
                events = json.loads(Path(self._session.end_profiling()).read_text("utf-8", "replace"))
        nodes = [event for event in events if event.get("args", {}).get("provider")]
        self.ran_on, self.notes = find_executing_provider(
            self._requested_provider, self._loaded_providers, nodes
        )
        if self._requested_provider not in self._loaded_providers:
            self.notes += self._preload_errors[:1]
        arenas = [node["args"] for node in nodes if "mem_in_use_peak" in node["args"]]  # newer versions only
        if arenas := [
            arena for arena in arenas if self.ran_on.startswith(_get_short_name(arena["provider"]))
        ]:
            # Subtract the weights that are in the arena before the first node. The others never enter it.
            initial_bytes = int(arenas[0]["mem_bytes_in_use"]) - int(arenas[0]["mem_in_use_delta"])
            self.working_bytes = max(int(arena["mem_in_use_peak"]) for arena in arenas) - initial_bytes


def copy_from_address(address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy the memory at `address` into a new tensor. Older ONNX Runtime has no public DLPack API."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu":
        ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    elif tensor.nbytes:
        interface = {"data": (address, False), "shape": (tensor.nbytes,), "typestr": "|u1", "version": 2}
        source = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
        tensor.view(-1).view(torch.uint8).copy_(source)
    return tensor


def find_executing_provider(
    requested: str, loaded: Sequence[str], nodes: Sequence[dict[str, Any]]
) -> tuple[str, list[str]]:
    """Determine from a profile which provider executed the model.

    Args:
        requested: The provider that the backend is named for.
        loaded: The session's providers, in order of priority.
        nodes: The profile's node events.

    Returns:
        The provider, followed by ", cpu" if some nodes ran on the CPU, and notes on any fallback.
    """
    compute_nodes = [
        node["args"] for node in nodes if not node["args"].get("op_name", "").startswith("Memcpy")
    ]
    counts = Counter(_get_short_name(node["provider"]) for node in compute_nodes)
    ran_on = next((name for name in loaded if counts[name]), loaded[0])
    if ran_on != requested:
        reason = "was assigned no nodes" if requested in loaded else "did not load (a library may be missing)"
        fallback = "the CPU" if ran_on == "cpu" else ran_on
        return ran_on, [f"The {requested} provider {reason}, so the model ran on {fallback}."]
    cpu_operators = list(
        dict.fromkeys(node["op_name"] for node in compute_nodes if _get_short_name(node["provider"]) == "cpu")
    )
    if requested == "cpu" or not cpu_operators:
        return ran_on, []
    return f"{ran_on}, cpu", [
        f"{format_count(counts['cpu'], 'node')} ran on the CPU: {format_list('operator', cpu_operators)}."
    ]


def _format_runtime_error(error: Exception) -> str:
    """Return the message of an ONNX Runtime exception without its status code prefix."""
    return format_error(error).rpartition(" : ")[2]
