"""Samples the GPU's sensors from the launcher's process, so that sampling does not affect the timings."""

from __future__ import annotations

from statistics import median
from time import monotonic
from typing import NamedTuple

from wincore_nb import hardware
from wincore_nb.bench.schema import Device, Sensors
from wincore_nb.hardware.device_index_map import find_gpu_by_uuid
from wincore_nb.hardware.nvidia import HARDWARE_BITS, POWER_CAP_BITS, THERMAL_BITS, get_driver_versions

_MIN_ACTIVE_PERCENT = 30  # an idle laptop GPU also sets the thermal throttle bit
_MIN_THROTTLED_SAMPLES = 5


class _SensorSample(NamedTuple):
    """One reading, with the time since the previous one."""

    reading: hardware.HardwareSample
    duration_s: float
    full_load: bool


class SensorSampler:
    """Collects NVML readings during a run.

    Create it before the worker starts, so that its first reading shows whether another program uses the
    GPU.
    """

    def __init__(self) -> None:
        gpus, self._missing = hardware.list_nvidia_gpus()
        self._initial_readings = {
            gpu: gpu.read() for parent in gpus for gpu in parent.list_mig_instances() or [parent]
        }
        self._gpu: hardware.NvidiaGpu | None = None
        self._samples: list[_SensorSample] = []
        self._last_sample_time = monotonic()

    def select_device(self, device: Device) -> None:
        """Choose the GPU to sample, once the worker has reported its device."""
        self._gpu = find_gpu_by_uuid(list(self._initial_readings), device.uuid) if device.uuid else None
        no_uuid_reason = "WebGPU has no sensors" if device.backend else "not an NVIDIA GPU"
        self._missing = (self._missing or "NVML does not list it") if device.uuid else no_uuid_reason
        self._last_sample_time = monotonic()

    def record_sample(self, full_load: bool) -> None:
        """Read the sensors. `full_load` says whether the stress test is running."""
        previous_time = self._last_sample_time
        self._last_sample_time = monotonic()
        if self._gpu:
            self._samples.append(
                _SensorSample(self._gpu.read(), self._last_sample_time - previous_time, full_load)
            )

    def summarize_samples(self) -> Sensors:
        """Reduce the samples to a `Sensors`, ignoring throttling that was brief or occurred while idle."""
        if not (self._gpu and self._samples):
            return Sensors(self._missing)
        readings = [sample.reading for sample in self._samples]
        active = [
            s for s in self._samples if s.full_load or (s.reading.utilization or 0) >= _MIN_ACTIVE_PERCENT
        ]
        throttled = [s for s in active if (s.reading.throttle_bits or 0) & (THERMAL_BITS | HARDWARE_BITS)]
        throttled = throttled if len(throttled) >= _MIN_THROTTLED_SAMPLES else []
        bits = 0
        for sample in throttled:
            bits |= sample.reading.throttle_bits or 0
        loaded = throttled or [sample for sample in active if sample.full_load]
        clocks = [sample.reading.clock_mhz for sample in loaded if sample.reading.clock_mhz]
        limits = self._gpu.read_limits()
        readable = any(each.throttle_bits is not None for each in readings)
        return Sensors(
            None if readable else readings[-1].missing["throttle_bits"],
            hardware.describe_throttle_reasons(bits & ~POWER_CAP_BITS),
            sum(sample.duration_s for sample in throttled),
            any((sample.reading.throttle_bits or 0) & POWER_CAP_BITS for sample in active),
            max(filter(None, (each.temperature_c for each in readings)), default=None),
            max(filter(None, (each.power_w for each in readings)), default=None),
            limits.power_limit_w,
            median(clocks) if clocks else None,
            limits.max_clock_mhz,
            self._initial_readings[self._gpu].utilization,
            get_driver_versions()[0],
        )
