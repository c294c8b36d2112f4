"""Selects a precision from the requested mode and the device's capabilities."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from wincore_nb._torch import recurrent_autocast
from wincore_nb.precision.devices import DeviceFacts, DeviceLike, get_device_capabilities, get_half_support
from wincore_nb.results.result import Message, Result, ResultView, Table

PrecisionName = str | int | torch.dtype
_DTYPE_BY_NAME = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8e5m2": torch.float8_e5m2,
}
_ALIASES_BY_NAME = {
    "fp64": "float64 f64 64 double",
    "fp32": "float32 f32 32 float single full",
    "tf32": "tensorfloat32",
    "fp16": "float16 f16 16 half",
    "bf16": "bfloat16 bfloat",
    "fp8": "float8 fp8e4m3 fp8e4m3fn float8e4m3 float8e4m3fn e4m3",
    "fp8e5m2": "float8e5m2 e5m2",
    "mixed": "amp",
    "auto": "",
}
_NAME_BY_ALIAS = {
    alias: name for name, aliases in _ALIASES_BY_NAME.items() for alias in (name, *aliases.split())
}
# Lightning's names.
_NAME_BY_ALIAS |= {"16mixed": "fp16", "fp16mixed": "fp16", "bf16mixed": "bf16", "32true": "fp32"}
_FOUR_BIT_PREFIXES = ("fp4", "nf4", "int4", "float4", "4bit", "mxfp4", "nvfp4")
_MODES = ("auto", "mixed", "fp32", "tf32", "fp16", "bf16")


@dataclass(frozen=True)
class PrecisionPlan(Result):
    """A selected precision. Weights stay in fp32 in every mode.

    Attributes:
        requested: The canonical name of the requested mode.
        mode: The selected mode: "fp32", "tf32", "fp16" or "bf16".
        device: The device that the plan is for.
        reason: Why `mode` was selected.
        warning: Why the requested mode is unsuitable for the device, or None. The mode is used
            regardless.
    """

    requested: str
    mode: str
    device: DeviceFacts
    reason: str
    warning: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPE_BY_NAME[self.mode]

    @property
    def uses_autocast(self) -> bool:
        return self.dtype != torch.float32

    @property
    def uses_scaler(self) -> bool:
        return self.mode == "fp16"

    @property
    def tf32(self) -> bool | None:
        """The value for torch's TF32 flags, or None to leave them unchanged."""
        return self.mode == "tf32" if self.device.has_tf32 and self.requested in ("fp32", "tf32") else None

    @property
    def overrides_recurrent_layers(self) -> bool:
        """Whether recurrent layers stay in the dtype of their weights, since torch would run them in fp16."""
        is_cuda_bf16 = self.mode == "bf16" and self.device.device_type == "cuda"
        return is_cuda_bf16 and recurrent_autocast.needs_recurrent_override()

    def _install_recurrent_override(self) -> None:
        if not torch.compiler.is_compiling() and self.overrides_recurrent_layers:
            recurrent_autocast.set_recurrent_override(True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._install_recurrent_override()  # for a model that another process has optimized

    def autocast(self) -> torch.autocast:
        """Create the autocast context manager for this plan.

        Returns:
            A `torch.autocast`, which is disabled for fp32 and tf32.
        """
        self._install_recurrent_override()
        dtype = self.dtype if self.uses_autocast else None
        return torch.autocast(self.device.device_type, dtype, enabled=self.uses_autocast)

    def build_view(self) -> ResultView:
        messages = [
            Message("neutral", self.reason),
            *([Message("warning", self.warning)] if self.warning else []),
        ]
        switches = {"Autocast": self.uses_autocast, "Loss scaling": self.uses_scaler}
        rows = [[label, "on" if is_on else "off"] for label, is_on in switches.items()]
        return ResultView(f"Precision: {self.mode}", messages=messages, tables=[Table([], rows)])

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        return [{**vars(self), "device": self.device.name, "uses_scaler": self.uses_scaler}]


def plan_precision(mode: PrecisionName = "auto", device: DeviceLike = None) -> PrecisionPlan:
    """Select a precision without changing any setting.

    Args:
        mode: "auto" selects a 16-bit mode where it is reliably faster, and "mixed" wherever one is
            supported. "fp32", "tf32", "fp16" and "bf16" select that mode. Aliases are those of
            `resolve_dtype`.
        device: The device, or a `DeviceFacts` to plan for another machine. By default, the
            accelerator in use, or else the CPU.

    Returns:
        The plan, with the reason for it.

    Raises:
        ValueError: `mode` or `device` is not supported.
    """
    requested = _normalize_name(mode)
    if requested not in _MODES:
        raise ValueError(f"The precision is {mode!r}, but autocast cannot train in it. Use one of {_MODES}.")
    capabilities = get_device_capabilities(device)
    half, is_default, support_reason = get_half_support(capabilities)
    chosen, warning = requested, None
    if requested in ("auto", "mixed"):
        chosen = half if half and (is_default or requested == "mixed") else "fp32"
        reason = f"{support_reason}. Using {chosen}{' with loss scaling' if chosen == 'fp16' else ''}."
        reason += f" 'mixed' would use {half}." if half and chosen == "fp32" else ""
    elif requested == "tf32" and not capabilities.has_tf32:
        chosen = "fp32"
        reason = f"{capabilities.name} is not an NVIDIA GPU of capability 8.0 or more. Using fp32."
    elif requested in ("fp32", "tf32"):
        switch = f" TF32 is {'on' if requested == 'tf32' else 'off'} for the whole process."
        reason = f"{requested}, as requested.{switch if capabilities.has_tf32 else ''}"
    else:
        reason = f"{requested}{' with loss scaling' if requested == 'fp16' else ''}, as requested."
        if half is None or (requested, half) == ("bf16", "fp16"):
            warning = f"{support_reason}. Use {half or 'fp32'} instead of {requested}."
    return PrecisionPlan(requested, chosen, capabilities, reason, warning)


def recommended_dtype(device: DeviceLike = None) -> torch.dtype:
    """Return the dtype that `amp()` computes in. `plan_precision()` also gives the reason.

    Args:
        device: The device. By default, the accelerator in use, or else the CPU.

    Returns:
        `torch.bfloat16`, `torch.float16` or `torch.float32`.

    Raises:
        ValueError: `device` is not supported.
    """
    return plan_precision("auto", device).dtype


def resolve_dtype(name: PrecisionName, device: DeviceLike = None) -> torch.dtype:
    """Convert a precision name to a dtype.

    Args:
        name: A name such as "bf16", "torch.half" or "16-mixed", a bit width, or a dtype.
        device: The device for which "auto" and "mixed" are resolved.

    Returns:
        The dtype.

    Raises:
        ValueError: `name` is unknown or is a 4-bit storage format.
    """
    canonical_name = _normalize_name(name)
    return (
        _DTYPE_BY_NAME[canonical_name]
        if canonical_name in _DTYPE_BY_NAME
        else plan_precision(canonical_name, device).dtype
    )


def _normalize_name(alias: PrecisionName) -> str:
    """Return the canonical name for `alias`, ignoring case, separators and a "torch." prefix."""
    text = re.sub(r"^torch\.|(?<=\w)[-_ ]", "", str(alias).strip().lower())
    if text.startswith(_FOUR_BIT_PREFIXES):
        raise ValueError(
            f"{alias!r} is not a compute dtype: 4 bits hold quantized weights, with a scale for each "
            "block, and torch has no general arithmetic on them. Quantize with torchao or bitsandbytes, "
            "and compute in bf16 or fp16."
        )
    if text not in _NAME_BY_ALIAS:
        raise ValueError(f"{alias!r} is not a known precision. Use one of: {', '.join(_ALIASES_BY_NAME)}.")
    return _NAME_BY_ALIAS[text]
