"""Applies a precision plan: autocast, loss scaling and the TF32 flags."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.backends import cuda, cudnn

from wincore_nb.precision.devices import DeviceLike
from wincore_nb.precision.plan import PrecisionName, PrecisionPlan, plan_precision
from wincore_nb.results.result import Result, ResultView


@dataclass(frozen=True)
class AmpContext(Result):
    """A precision plan with its autocast context and gradient scaler.

    Both are no-ops if the plan does not need them, so the same training loop works on every device.
    """

    plan: PrecisionPlan
    scaler: GradScaler

    def autocast(self) -> torch.autocast:
        """Create the context manager to put around the forward pass and the loss.

        Returns:
            A `torch.autocast`, which is disabled for fp32 and tf32.
        """
        return self.plan.autocast()

    def build_view(self) -> ResultView:
        return self.plan.build_view()

    def _get_frame_rows(self) -> Sequence[Any]:
        return self.plan._get_frame_rows()


def amp(mode: PrecisionName = "auto", device: DeviceLike = None) -> AmpContext:
    """Set up automatic mixed precision for a device.

    "fp32" and "tf32" set torch's TF32 flags for the whole process. A mode that is slow or unstable on
    the device is applied with a RuntimeWarning.

    Args:
        mode: "auto", "mixed", "fp32", "tf32", "fp16" or "bf16"; see `plan_precision`.
        device: The device. By default, the accelerator in use, or else the CPU.

    Returns:
        An object with `autocast()`, `scaler` and `plan`.

    Raises:
        ValueError: `mode` or `device` is not supported.
    """
    return apply_plan(plan_precision(mode, device))


def apply_plan(plan: PrecisionPlan) -> AmpContext:
    """Emit the plan's warning, make its process-wide settings and create the gradient scaler."""
    if plan.warning:
        warnings.warn(plan.warning, RuntimeWarning, stacklevel=3)
    if plan.tf32 is not None:  # permanently, since backward runs outside the autocast block
        _set_tf32(plan.tf32)
    plan._install_recurrent_override()
    return AmpContext(plan, GradScaler(plan.device.device_type, enabled=plan.uses_scaler))


def _set_tf32(enabled: bool) -> None:
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    cudnn.allow_tf32 = enabled
    # Reading a legacy flag raises if it disagrees with `fp32_precision`, so set both.
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if enabled else "ieee"  # type: ignore[attr-defined]


def is_tf32_enabled(in_cudnn: bool) -> bool:
    """Return the TF32 flag of cuDNN (convolutions, RNNs) if `in_cudnn`, otherwise that of matmuls."""
    return bool((cudnn.conv if in_cudnn else cuda.matmul).fp32_precision == "tf32")  # type: ignore[attr-defined]
