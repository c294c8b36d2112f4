"""Reads AMD, Intel and Apple GPUs through torch and the vendors' libraries."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import Any

from wincore_nb.hardware.device_index_map import get_initialized_cuda
from wincore_nb.hardware.sample import Gpu, GpuLimits, HardwareSample, QueryResult

# torch reads these through amdsmi on ROCm and Level Zero on Intel.
_SENSOR_BY_FIELD = {
    "temperature_c": "temperature",
    "utilization": "utilization",
    "power_w": "power_draw",
    "clock_mhz": "clock_rate",
    "used_bytes": "device_memory_used",
}
_JUNCTION_SLOWDOWN_C = 100.0  # assumed if amdsmi reports none
_JUNCTION_MARGIN_C = 5.0


def _query_number(owner: Any, function: str, *arguments: Any) -> QueryResult:
    """Call `owner.function(*arguments)`, and convert an exception or non-numeric result to a reason."""
    try:
        value = getattr(owner, function)(*arguments)
    except Exception as error:  # each vendor's library raises errors of its own
        return None, f"{type(error).__name__}: {error}"
    return (value, "") if isinstance(value, (int, float)) else (None, "the driver returned no value")


class TorchGpu(Gpu):
    """A device of `torch.cuda` or `torch.xpu`. If `no_sensors_reason` is given, no sensor is queried."""

    def __init__(self, vendor: str, key: str, backend: Any, index: int, no_sensors_reason: str = "") -> None:
        self.vendor = vendor
        self.key = key
        self.properties = backend.get_device_properties(index)
        self.name = self.properties.name
        if vendor == "NVIDIA":
            self.capability = self.properties.major, self.properties.minor
        self._backend, self._index, self._no_sensors_reason = backend, index, no_sensors_reason

    def _read_sensor(self, sensor: str) -> QueryResult:
        return (
            (None, self._no_sensors_reason)
            if self._no_sensors_reason
            else _query_number(self._backend, sensor, self._index)
        )

    def read_temperature(self) -> QueryResult:
        return self._read_sensor("temperature")

    def read(self) -> HardwareSample:
        results = {field: self._read_sensor(sensor) for field, sensor in _SENSOR_BY_FIELD.items()}
        return HardwareSample.from_results({**results, "total_bytes": (self.properties.total_memory, "")})


class AmdGpu(TorchGpu):
    """A ROCm device. Power and temperature come from amdsmi directly.

    `torch.cuda.power_draw` gives watts in torch 2.11 and milliwatts in 2.16. `torch.cuda.temperature` gives
    the junction sensor, which under load reads far above the edge sensor that matches NVML's temperature.
    """

    def __init__(self, backend: Any, index: int) -> None:
        super().__init__("AMD", f"cuda:{index}", backend, index)

    def _read_sensor(self, sensor: str) -> QueryResult:
        if sensor == "power_draw":
            return _query_number(self, "_read_power_w")
        if sensor == "temperature":
            return _query_number(self, "_read_temperature_c", self._temperature_sensor, "CURRENT")
        return super()._read_sensor(sensor)

    def _read_power_w(self) -> float | None:
        handle = self._backend._get_amdsmi_handler(self._index)
        power = self._backend.amdsmi.amdsmi_get_power_info(handle)
        values = (power.get(name) for name in ("average_socket_power", "current_socket_power"))
        return next((value for value in values if isinstance(value, (int, float))), None)  # or it is "N/A"

    def _read_temperature_c(self, sensor: str, metric: str) -> Any:
        handle = self._backend._get_amdsmi_handler(self._index)
        amdsmi = self._backend.amdsmi
        sensor_type = getattr(amdsmi.AmdSmiTemperatureType, sensor)
        return amdsmi.amdsmi_get_temp_metric(
            handle, sensor_type, getattr(amdsmi.AmdSmiTemperatureMetric, metric)
        )

    @cached_property
    def _temperature_sensor(self) -> str:
        """The edge sensor if there is one. Instinct MI300 and later have only the junction sensor."""
        return "EDGE" if _query_number(self, "_read_temperature_c", "EDGE", "CURRENT")[0] else "JUNCTION"

    def read_limits(self) -> GpuLimits:
        return GpuLimits(
            _query_number(self, "_read_temperature_c", self._temperature_sensor, "CRITICAL")[0] or None
        )

    def get_pause_threshold_c(self) -> float:
        if self._temperature_sensor == "EDGE":
            return super().get_pause_threshold_c()
        return (self.read_limits().slowdown_c or _JUNCTION_SLOWDOWN_C) - _JUNCTION_MARGIN_C


class AppleGpu(Gpu):
    """The MPS device. It reports memory usage only."""

    vendor, key, unified_memory = "Apple", "mps:0", True

    def __init__(self, torch: Any) -> None:
        self._mps = torch.mps
        self.name = getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")()

    def read(self) -> HardwareSample:
        memory = {
            "total_bytes": _query_number(self._mps, "recommended_max_memory"),
            "used_bytes": _query_number(self._mps, "driver_allocated_memory"),
            "reserved_bytes": _query_number(self._mps, "driver_allocated_memory"),
            "process_bytes": _query_number(self._mps, "current_allocated_memory"),
        }
        return HardwareSample.from_results(
            dict.fromkeys(_SENSOR_BY_FIELD, (None, "torch does not report it on macOS")) | memory
        )


def list_non_nvidia_gpus(start: bool) -> list[Gpu]:
    """List the AMD, Intel or Apple GPUs, if torch is imported.

    Args:
        start: Allow initializing the ROCm or XPU backend. Otherwise only an initialized one is queried.
    """
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "compile"):  # absent, or another thread is still importing it
        return []
    if torch.version.hip and (get_initialized_cuda() or (start and torch.cuda.is_available())):
        return [AmdGpu(torch.cuda, i) for i in range(torch.cuda.device_count())]
    if torch.xpu.is_initialized() or (start and torch.xpu.is_available()):
        return [TorchGpu("Intel", f"xpu:{i}", torch.xpu, i) for i in range(torch.xpu.device_count())]
    return [AppleGpu(torch)] if torch.backends.mps.is_available() else []
