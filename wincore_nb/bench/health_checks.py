"""The rules that derive a verdict and warnings from a benchmark's measurements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import median

from wincore_nb.bench.schema import BenchmarkData, Device, Measurement, Sensors
from wincore_nb.results.formatting import format_count, format_duration, format_list, format_number
from wincore_nb.results.result import Message

# The fraction of the rated speed below which a GPU is slow. These allow for a laptop at its power cap.
_MIN_RATED_FRACTIONS = {"memory copy": 0.5, "gemm fp32": 0.2}
_MIN_SATURATING_CALL_S = 50e-6  # a shorter call cannot reach the ceiling
_MIN_SUSTAINED_FRACTION = 0.75
_MIN_RATE_SAMPLES = 6
_BUSY_PERCENT = 30  # GPU utilization before the benchmark that suggests another program
# Beyond any of these, the timings indicate that another process shared the device.
_MAX_ROUND_TRIP_S, _MAX_SUSTAINED_TO_BURST, _MAX_SPREAD = 1e-3, 1.5, 0.25


def compute_rated_fraction(row: Measurement, device: Device) -> float | None:
    """Return the measured rate over the rated one, or None if there is no valid comparison."""
    rated = {"gemm fp32": device.rated_fp32_flops}.get(row.name)
    rated = device.rated_bytes_per_s if row.group == "memory" else rated
    return row.value / rated if rated and row.value and (row.seconds or 0) >= _MIN_SATURATING_CALL_S else None


def _compute_sustained_fraction(rates: Sequence[tuple[float, float]]) -> float | None:
    """Return the rate in the last third of the sustained load, divided by that in the first."""
    if len(rates) < _MIN_RATE_SAMPLES:
        return None
    values, third = [rate for _, rate in rates], len(rates) // 3
    return median(values[-third:]) / first if (first := median(values[:third])) else None


def _describe_throttling(sensors: Sensors) -> Message:
    text = f"Throttled ({', '.join(sensors.throttled)}) for {format_duration(sensors.throttled_s)}"
    text += f", at up to {sensors.temperature_c:.0f} °C" if sensors.temperature_c else ""
    if sensors.clock_mhz and sensors.max_clock_mhz:
        text += f": {format_number(sensors.clock_mhz)} of {format_number(sensors.max_clock_mhz, ' MHz')}"
    advice = "Improve its cooling" if "thermal" in sensors.throttled else "Check its power supply and cables"
    return Message("warning", f"{text}. {advice}.")


def find_problems(result: BenchmarkData) -> Iterator[tuple[str, Message]]:
    """Yield the verdict and message of each problem, the most severe first."""
    if wrong := result.named("wrong"):
        text = f"Incorrect results in {format_list('test', wrong)}. Do not train on this device"
        advice = "undo any overclock, check its cooling, and try another driver and torch"
        yield "wrong", Message("critical", f"{text}: {advice}.")
    if failed := result.named("failed"):
        yield (
            "failed",
            Message("critical", f"Errors in {format_list('test', failed)}. %doctor --full may say why."),
        )
    sensors = result.sensors
    sustained_fraction = _compute_sustained_fraction(result.sustained_rates)
    has_slowed = sustained_fraction and sustained_fraction < _MIN_SUSTAINED_FRACTION
    if sensors.throttled:
        yield "throttled", _describe_throttling(sensors)
    # If the driver reports throttle reasons, a slowdown without one is the power cap or another program.
    elif sustained_fraction and has_slowed and sensors.missing and result.device.device != "cpu":
        text = f"The device slowed by {1 - sustained_fraction:.0%} under sustained load."
        yield "throttled", Message("warning", f"{text} Check its cooling and power supply.")
    for row in result.measurements:
        fraction = compute_rated_fraction(row, result.device)
        if fraction and fraction < _MIN_RATED_FRACTIONS.get(row.name, 0):
            text = f"{row.name} reaches only {fraction:.0%} of the GPU's rated speed."
            advice = "Close other programs that use it, plug in a laptop, and check the power mode."
            yield "slow", Message("warning", f"{text} {advice}")
            break
    if skipped := [row for row in result.measurements if row.status == "skipped"]:
        reasons = {"memory" if "memory" in (row.reason or "") else row.reason for row in skipped}
        advice = " There was not enough memory. Free some with %vram --free." if "memory" in reasons else ""
        advice += " Time ran out; a second run starts faster." if "out of time" in reasons else ""
        yield "incomplete", Message("warning", f"{format_count(len(skipped), 'test')} did not run.{advice}")
    elif not (result.named("right") or wrong or failed or result.crossovers):
        yield "incomplete", Message("neutral", "None of these tests applies to this device.")


def _has_device_contention(result: BenchmarkData) -> bool:
    """Return whether the timings show that another process was using the device.

    Processes share a GPU in time slices of milliseconds, which lengthens round trips and makes timings
    noisy.
    """
    rates = {row.name: row.value for row in result.measurements if row.value}
    spreads = [row.spread for row in result.measurements if row.spread is not None]
    exceeds_burst = any(
        rate > _MAX_SUSTAINED_TO_BURST * rates.get(name.removeprefix("sustained "), rate)
        for name, rate in rates.items()
    )
    is_noisy = sum(spread > _MAX_SPREAD for spread in spreads) > max(2, len(spreads) / 3)
    # A WebGPU read allocates and maps a buffer, which can take a millisecond on an idle GPU.
    is_delayed = not result.device.backend and rates.get("launch and read", 0) > _MAX_ROUND_TRIP_S
    return not result.quick and (is_delayed or exceeds_burst or is_noisy)


def list_health_messages(result: BenchmarkData) -> list[Message]:
    """Return every message to show for `result`."""
    messages = [message for _, message in find_problems(result)]
    if not messages:
        throttling_note = "" if result.sensors.missing else ", and it did not throttle"
        messages.append(Message("good", f"Healthy: every result agrees with its reference{throttling_note}."))
    if result.device.is_software:
        text = "This is a software adapter: it runs on the CPU, so these rates are not a GPU's."
        messages.append(Message("info", text))
    for limit in ("time", "memory"):
        if limited := [row.name for row in result.measurements if row.held_by == limit]:
            text = f"The {limit} budget limited the size of {format_list('test', limited)}. Rates may be low."
            messages.append(Message("info", text))
    return messages + list_contention_messages(result)


def list_contention_messages(result: BenchmarkData) -> list[Message]:
    """Return the evidence that other processes used the device or the CPU while `result` was measured."""
    messages = []
    if _has_device_contention(result):
        text = "The timings show that another program was using the device, so the rates are too low. "
        text += "Close it and run the benchmark again."
        messages.append(Message("warning", text))
    elif (busy := result.sensors.utilization_before or 0) >= _BUSY_PERCENT:
        text = (
            f"The GPU was {busy:.0f}% busy at the start. If another program uses it, the rates are too low."
        )
        messages.append(Message("info", text))
    if result.disturbance:
        messages.append(Message("warning", result.disturbance))
    return messages
