"""Converts a `NanOrigin` into the JSON finding that `rules/nan_origin.py` turns into an issue."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from math import isfinite, isnan
from typing import Any

from torch import Tensor, nn

from wincore_nb._torch.unwrapping import ORIGINAL_MODULE_ATTRIBUTE, get_original_module
from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb.diagnostics.nan_guards import operators
from wincore_nb.diagnostics.nan_guards.origins import MAX_SAMPLES, NanOrigin
from wincore_nb.diagnostics.probes.optimizers import DATA_PARALLEL_CLASSES
from wincore_nb.diagnostics.rules.nan_origin import LOSS_MODULE_NAME, UNKNOWN_MODULE_NAME
from wincore_nb.results.formatting import format_number

type Finding = dict[str, Any]
type ModelNamer = Callable[[nn.Module], str]  # returns the prefix of the layer names of a guarded model

_WRAPPED_MODULE_NAMES = (ORIGINAL_MODULE_ATTRIBUTE, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def iter_named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Iterate like `named_modules`, without the names that wrappers such as DDP and `torch.compile` add."""
    parents: dict[str, tuple[str, nn.Module]] = {}  # by path
    for path, module in model.named_modules():
        parent_path, _, key = path.rpartition(".")
        name, parent = parents.get(parent_path, (prefix, None))
        is_wrapped = key in _WRAPPED_MODULE_NAMES or isinstance(parent, DATA_PARALLEL_CLASSES)
        parents[path] = name if is_wrapped else _join_names(name, key), module
        yield parents[path]


def _join_names(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def build_unknown_finding(value: float, is_backward: bool, reason: str) -> Finding:
    """Describe a non-finite loss or gradient whose origin was not found, for `reason`."""
    finding = _build_layer_finding(NanOrigin(value, is_backward=is_backward, is_exact=False))
    return finding | {"module": UNKNOWN_MODULE_NAME, "kind": "unknown", "replay_failure": reason}


def build_finding(origin: NanOrigin, model: nn.Module | None, name_model: ModelNamer) -> Finding:
    """Describe `origin`. `model` is the outermost guarded module in which it lies, if there is one."""
    finding = _build_layer_finding(origin) | _describe_operation(origin)
    names = list(iter_named_modules(model, name_model(model))) if model is not None else []
    if argument := origin.argument:
        finding = {key: value for key, value in finding.items() if key != "overflow"}
        # The rows of a packed or time-major argument are not samples.
        has_other_rows = origin.rows and origin.batch and origin.batch.size != argument.row_count
        return finding | {
            "code": "input_nan",
            "module": "<input>",
            "kind": _get_class_name(argument.model),
            "argument": argument.path,
            "samples": (origin.rows if has_other_rows else argument.rows)[:MAX_SAMPLES],
        }
    if origin.stored_tensor is not None and (owner := _find_owner(origin.stored_tensor, names)):
        return finding | {"code": "parameter_nan"} | owner
    layer_names = {module: name for name, module in reversed(names)}
    if layers := [module for module in origin.modules if module in layer_names]:
        return finding | {"module": layer_names[layers[-1]], "kind": _get_class_name(layers[-1])}
    return finding


def _build_layer_finding(origin: NanOrigin) -> Finding:
    is_compiled = origin.is_compiled or any(
        get_original_module(each) is not None or vars(each).get("_compiled_call_impl")
        for each in origin.modules
    )
    finding = {
        "module": LOSS_MODULE_NAME,
        "kind": "loss",
        "compiled": is_compiled,
        "value": "NaN" if isnan(origin.value) else "Inf",
    }
    if origin.is_backward:
        return finding | {"code": "module_grad_nan", "exact": origin.is_exact, "float16": origin.uses_float16}
    return finding | {"code": "module_output_nan", "overflow": origin.is_overflow}


def _describe_operation(origin: NanOrigin) -> Finding:
    evidence: Finding = {"preexisting": origin.stored_tensor is not None}
    if origin.operator:
        evidence["operator"] = origin.operator
    if origin.operands:  # JSON has no NaN or infinity
        evidence["operands"] = [each if isfinite(each) else format_number(each) for each in origin.operands]
    if origin.line:
        evidence["source"] = format_source_location(*origin.line)
    if origin.batch and (rows := origin.rows[:MAX_SAMPLES]):
        evidence |= {"samples": rows, **origin.batch.describe_rows(rows)}
    return evidence


def _find_owner(tensor: Tensor, names: list[tuple[str, nn.Module]]) -> Finding | None:
    """Return the evidence for the parameter or buffer that `tensor` is, or is a view of."""
    storage = operators.get_storage(tensor)
    for name, module in names:
        for key, candidate in chain(module._parameters.items(), module._buffers.items()):
            # cuDNN keeps all the weights of a recurrent layer in one storage.
            if (
                operators.get_storage(candidate) is storage
                and candidate is not None
                and not candidate.isfinite().all()
            ):
                return {"module": name, "kind": _get_class_name(module), "parameter": _join_names(name, key)}
    if isinstance(base := tensor if tensor._base is None else tensor._base, nn.Parameter):
        return {"module": "", "kind": "Parameter", "parameter": f"<parameter of shape {list(base.shape)}>"}
    return None


def _get_class_name(module: nn.Module) -> str:
    original = get_original_module(module)
    return type(module if original is None else original).__name__
