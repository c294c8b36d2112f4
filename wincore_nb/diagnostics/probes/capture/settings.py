"""Describes an optimizer, a scheduler or a model as flat configuration keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from inspect import signature
from math import isfinite
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch import private_api
from wincore_nb._torch.unwrapping import get_original_module
from wincore_nb.diagnostics.probes.optimizers import DATA_PARALLEL_CLASSES, iter_parameters
from wincore_nb.precision import get_device_capabilities

_MAX_GROUPS = 16
_MAX_SEQUENCE_LENGTH = 16
_MAX_WORD_LENGTH = 32
# These choose an implementation, and are omitted at their defaults.
_IMPLEMENTATION_FLAGS = ("capturable", "differentiable", "foreach", "fused", "maximize")
_SCHEDULER_STATE = ("last_epoch", "verbose")


def describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """Return the settings of the first parameter group, and what differs in each of the others."""
    first, *others = (_describe_group(group) for group in optimizer.param_groups[:_MAX_GROUPS])
    settings = {"name": type(optimizer).__name__, **first}
    if others:
        settings["groups"] = len(optimizer.param_groups)
    for index, group in enumerate(others, 1):
        settings |= {f"group{index}.{key}": value for key, value in group.items() if value != first.get(key)}
    return _add_prefix("optimizer", settings)


def find_slow_settings(optimizer: Optimizer, autocast_dtype: torch.dtype | None) -> dict[str, bool]:
    """Return a key for each setting of a CUDA model that has a faster alternative."""
    parameter = next(iter_parameters(optimizer), None)
    if parameter is None or parameter.device.type != "cuda":
        return {}
    is_fp32 = autocast_dtype is None and parameter.dtype == torch.float32
    is_fusable = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    findings = {
        "fp32": is_fp32 and get_device_capabilities(parameter.device).has_tensor_cores,
        "unfused_optimizer": is_fusable and not optimizer.param_groups[0].get("fused"),
    }
    return {name: True for name, is_found in findings.items() if is_found}


def describe_scheduler(scheduler: Any) -> dict[str, Any]:
    """Return the scheduler's class, and the constructor arguments that it has kept as attributes."""
    names = [name for name in signature(type(scheduler).__init__).parameters if name not in _SCHEDULER_STATE]
    arguments = {name: vars(scheduler).get(name) for name in names}
    if isinstance(milestones := arguments.get("milestones"), Counter):
        arguments["milestones"] = sorted(milestones.elements())
    settings = {"name": type(scheduler).__name__, **select_settings(arguments)}
    if parts := getattr(scheduler, "_schedulers", None):
        settings["schedulers"] = [type(part).__name__ for part in parts]
    return _add_prefix("scheduler", settings)


def describe_model(optimizer: Optimizer, candidates: Iterable[nn.Module]) -> dict[str, Any]:
    """Describe the largest of the `candidates` that have most of the optimizer's parameters."""
    parameters = {id(parameter): parameter for parameter in iter_parameters(optimizer)}
    model = None
    best_overlap = 0
    model_parameters = dict[int, Tensor]()
    for candidate in dict.fromkeys(map(_unwrap_model, candidates)):
        own: dict[int, Tensor] = {id(parameter): parameter for parameter in candidate.parameters()}
        overlap = len(own.keys() & parameters.keys())
        if overlap and (overlap, len(own)) > (best_overlap, len(model_parameters)):
            model, best_overlap, model_parameters = candidate, overlap, own
    settings = {
        "class": None if model is None else type(model).__name__,
        "parameters": _count_elements((model_parameters | parameters).values()),
        "trainable_parameters": _count_elements(each for each in parameters.values() if each.requires_grad),
    }
    if model is not None:
        rates = sorted({layer.p for layer in model.modules() if isinstance(layer, private_api.DropoutNd)})
        settings["dropout"] = _convert_setting(rates[0] if len(rates) == 1 else rates or None)
    return _add_prefix("model", settings)


def _unwrap_model(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, DATA_PARALLEL_CLASSES) else get_original_module(model)
    return model if inner is None else _unwrap_model(inner)


def _count_elements(parameters: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))


def _describe_group(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in group.items()
        if key not in ("params", "param_names", "initial_lr") and (key not in _IMPLEMENTATION_FLAGS or value)
    }
    # A scheduler has already changed `lr`, to 0 in a warm-up.
    return select_settings(settings | {"lr": group.get("initial_lr", group.get("lr"))})


def select_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    converted = {str(key): _convert_setting(value) for key, value in values.items()}
    return {key: value for key, value in converted.items() if value is not None}


def _convert_setting(value: Any) -> Any:
    """Return a number, a single word or a short list of them as JSON. Anything else becomes None."""
    if isinstance(value, Tensor):  # reading one on a GPU would synchronize
        value = value.item() if value.is_cpu and value.numel() == 1 else None
    if isinstance(value, bool | int):
        return value
    if isinstance(value, Real):
        return float(value) if isfinite(value) else str(value)
    if isinstance(value, str):
        return value if value.isidentifier() and len(value) <= _MAX_WORD_LENGTH else None
    if isinstance(value, list | tuple) and len(value) <= _MAX_SEQUENCE_LENGTH:
        elements = [None if isinstance(each, list | tuple) else _convert_setting(each) for each in value]
        return None if None in elements else elements
    return None


def _add_prefix(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in settings.items() if value is not None}
