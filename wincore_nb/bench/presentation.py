"""Builds the text, tables and charts for a benchmark, a roofline and a comparison."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from wincore_nb.bench import health_checks
from wincore_nb.bench.comparison import BenchComparison, Change, Judgement
from wincore_nb.bench.report import Benchmark
from wincore_nb.bench.roofline import Ceilings, Placement, Roofline
from wincore_nb.bench.schema import Crossover, Measurement, format_quantity
from wincore_nb.results.formatting import (
    DASH,
    format_count,
    format_duration,
    format_list,
    format_number,
    format_precise_duration,
    sanitize_text,
)
from wincore_nb.results.result import (
    Cell,
    Level,
    Message,
    Plot,
    PlotSeries,
    ResultView,
    Table,
    create_cell,
    register_view,
)

_STATUS_LEVELS: dict[str, Level] = {"wrong": "critical", "failed": "critical", "skipped": "warning"}
_JUDGEMENT_LEVELS: dict[Judgement, Level] = {
    "faster": "good",
    "mended": "good",
    "slower": "warning",
    "broken": "critical",
}
_JUDGEMENT_PHRASES: dict[Judgement, str] = {
    "broken": "B is incorrect or fails in",
    "slower": "B is slower in",
    "mended": "B is correct again in",
    "faster": "B is faster in",
}
_ROOFLINE_GROUPS = ("conv", "attention", "fft", "sparse")
_MAX_OPERATOR_ROWS = 12
_SAME_RATE_RATIO = 1.1  # rates within this ratio count as equal


@register_view(Benchmark)
def build_benchmark_view(result: Benchmark) -> ResultView:
    """Describe a benchmark, with incorrect and failed tests at the top of its table."""
    ordered = sorted(result.measurements, key=lambda row: row.status not in ("wrong", "failed"))
    rows = [_build_measurement_row(row, result) for row in ordered]
    crossovers = [] if result.quick else [each for each in result.crossovers if each.races]
    crossover_rows = [
        [each.name, _format_crossover(each, with_copies=False), _format_crossover(each, with_copies=True)]
        for each in crossovers
    ]
    points = [
        (row.name, row.flops / row.moved_bytes, row.flops / row.seconds)
        for row in result.measurements
        if row.flops and row.moved_bytes and row.seconds and row.group in _ROOFLINE_GROUPS
    ]
    plots = [] if result.quick else build_roofline_plots(result.ceilings, "tests", points)
    crossover_header = ["Test", "Data on the GPU", "Including transfers"]
    return ResultView(
        f"Benchmark of {result.device.name}",
        _list_benchmark_figures(result),
        health_checks.list_health_messages(result),
        [
            Table(["Test", "Result", "Measured", "Time per call", "Size", ""], rows),
            Table(crossover_header, crossover_rows, "Where the GPU overtakes the CPU"),
        ],
        _list_benchmark_notes(result),
        plots=[*plots, *(_build_crossover_plot(each) for each in crossovers if each.name == "gemm fp32")],
    )


def _create_meter(fraction: float, suffix: str = "") -> Cell:
    return Cell(f"{fraction:.0%}{suffix}", fraction=min(1.0, fraction))


def _build_measurement_row(row: Measurement, result: Benchmark) -> list[str | Cell]:
    dash = Cell(DASH, row.reason or "")
    if row.status != "right":
        status = Cell(row.status, level=_STATUS_LEVELS.get(row.status))
        return [row.name, status, dash, dash, row.size or dash, row.reason or ""]
    note = "" if result.quick else _describe_rate(row, result)
    return [row.name, "right", row.rate(), format_precise_duration(row.seconds), row.size or "", note]


def _describe_rate(row: Measurement, result: Benchmark) -> str | Cell:
    """Relate the measured rate to the device's rated or measured peak, where one applies."""
    ceilings = result.ceilings
    precision = "fp16" if row.name.endswith("fp16") else "fp32"
    if row.held_by:
        return f"size limited by {row.held_by}"
    if row.unit == "share":
        return "of a copy overlaps with compute"
    if (fraction := health_checks.compute_rated_fraction(row, result.device)) and row.value:
        return _create_meter(fraction, f" of the rated {format_quantity(row.value / fraction, row.unit)}")
    if row.group == "sustained" and row.value and (burst := ceilings.flops.get(row.name.split()[-1])):
        return _create_meter(row.value / burst, " of the burst rate")
    if row.group in _ROOFLINE_GROUPS and row.flops and row.moved_bytes and row.seconds:
        bound, min_s = ceilings.find_bound(row.flops, row.moved_bytes, precision)
        return _create_meter(min_s / row.seconds, f" of the {bound} ceiling") if bound else ""
    return ""


def _format_crossover(crossover: Crossover, with_copies: bool) -> str:
    point = crossover.find_crossover_point(with_copies)
    if point is None:
        return f"not by {crossover.races[-1].label}"
    return f"already at {point.label}" if point is crossover.races[0] else point.label


def _build_crossover_plot(crossover: Crossover) -> Plot:
    fields = {"CPU": "cpu_s", "GPU": "device_s", "GPU with copies": "with_copies_s"}
    series = [
        PlotSeries(name, [(point.size, 1e6 * getattr(point, field)) for point in crossover.races])
        for name, field in fields.items()
    ]
    return Plot(f"Time of {crossover.name}", "matrix size", "us", series, log_x=True, log_y=True)


def _list_benchmark_figures(result: Benchmark) -> list[tuple[str, str]]:
    ceilings = result.ceilings
    figures = [(f"{len(result.named('right'))} correct", f"in {format_duration(result.seconds)}")]
    if result.quick:
        return figures
    figures += [(format_quantity(ceilings.bytes_per_s, "B/s"), "memory")] if ceilings.bytes_per_s else []
    half = max(("bf16", "fp16"), key=lambda name: ceilings.flops.get(name, 0))
    precisions = [name for name in ("fp32", half) if name in ceilings.flops]
    return figures + [(format_quantity(ceilings.flops[name], "FLOP/s"), name) for name in precisions]


def _format_environment(result: Benchmark) -> str:
    driver = f"driver {result.sensors.driver}, " if result.sensors.driver else ""
    return f"torch {result.device.torch}, {driver}{result.when[:16].replace('T', ' ')}"


def _list_benchmark_notes(result: Benchmark) -> list[str]:
    device, sensors = result.device, result.sensors
    notes = ["A quick run uses only the smallest sizes, so these are not peak rates."] if result.quick else []
    if sensors.missing and device.device != "cpu":
        notes.append(f"Throttling could not be read: {sensors.missing}.")
    pairs = (sensors.clock_mhz, sensors.max_clock_mhz, " MHz"), (sensors.power_w, sensors.power_limit_w, " W")
    readings = [
        f"{format_number(value)} of {format_number(limit, unit)}"
        for value, limit, unit in pairs
        if value and limit
    ]
    readings += [format_number(sensors.temperature_c, " °C")] if sensors.temperature_c else []
    if readings:
        power_note = " The GPU reached its power cap, which is normal." if sensors.power_capped else ""
        notes.append(f"Under load: {', '.join(readings)}.{power_note}")
    threads = format_count(device.threads, "thread")
    host = threads if device.device == "cpu" else f"{device.cpu} with {threads}"
    return [*notes, f"{device.device}, {host}, {_format_environment(result)}"]


@register_view(Roofline)
def build_roofline_view(roofline: Roofline) -> ResultView:
    """Describe the operators that take the most time, relative to the device's ceilings."""
    shown = roofline.placements[:_MAX_OPERATOR_ROWS]
    figures, summary = _summarize_placements(roofline.placements)
    points = [
        (_shorten_operator_name(each.name), each.flops_per_byte, each.flops_per_s)
        for each in shown
        if each.flops_per_byte and each.flops_per_s
    ]
    precisions = {each.precision for each in shown}
    used_flops = {name: rate for name, rate in roofline.ceilings.flops.items() if name in precisions}
    ceilings = replace(roofline.ceilings, flops=used_flops or roofline.ceilings.flops)
    omitted_count = len(roofline.placements) - len(shown)
    notes = [f"And {format_count(omitted_count, 'more operator')}, in .to_frame()."] if omitted_count else []
    if any((each.share or 0) > _SAME_RATE_RATIO for each in shown):
        notes.append("An operator can exceed 100% if its data stays in the cache, or it is faster than gemm.")
    header = ["Operator", "Precision", "Total time", "FLOPs per byte", "Rate", "Bound by", "Of its ceiling"]
    return ResultView(
        f"Roofline of {roofline.device}",
        figures,
        [*([Message("warning", roofline.warning)] if roofline.warning else []), summary],
        [Table(header, [_build_placement_row(each) for each in shown])],
        notes,
        plots=build_roofline_plots(ceilings, "operators", points),
    )


def build_roofline_plots(
    ceilings: Ceilings, series_name: str, points: Sequence[tuple[str, float, float]]
) -> list[Plot]:
    """Return the roofline chart, or an empty list if the memory or compute ceiling is unknown.

    Args:
        ceilings: The measured peak rates. Precisions with nearly equal rates share one line.
        series_name: The legend entry for `points`.
        points: The label, FLOPs per byte and FLOP/s of each point.
    """
    bandwidth = ceilings.bytes_per_s
    if not (bandwidth and ceilings.flops):
        return []
    scale, unit = (1e12, "TFLOP/s") if max(ceilings.flops.values()) >= 1e12 else (1e9, "GFLOP/s")
    precisions_by_peak: dict[float, list[str]] = {}
    for precision, rate in sorted(ceilings.flops.items(), key=lambda item: -item[1]):
        peak = next((each for each in precisions_by_peak if each < _SAME_RATE_RATIO * rate), rate)
        precisions_by_peak.setdefault(peak, []).append(precision)
    intensities = [x for _, x, _ in points] + [peak / bandwidth for peak in precisions_by_peak]
    min_x, max_x = min(intensities) / 2, max(intensities) * 4
    series = []
    for index, (peak, precisions) in enumerate(precisions_by_peak.items()):
        slope = [] if index else [(min_x, min_x * bandwidth / scale)]
        line = [*slope, (peak / bandwidth, peak / scale), (max_x, peak / scale)]
        series.append(PlotSeries(", ".join(precisions), line))
    scaled_points = [(x, y / scale) for _, x, y in points]
    series.append(PlotSeries(series_name, scaled_points, line=False, labels=[label for label, *_ in points]))
    return [Plot("Roofline", "FLOPs per byte", unit, series, log_x=True, log_y=True)]


def _shorten_operator_name(name: str) -> str:
    short = re.sub(r"^aten::_?(native_|scaled_dot_product_)?", "", name)
    return short.replace("convolution", "conv").replace("_backward", " back")


def _build_placement_row(placement: Placement) -> list[str | Cell]:
    intensity, rate = placement.flops_per_byte, placement.flops_per_s
    return [
        sanitize_text(placement.name, 48),
        create_cell(placement.precision),
        format_precise_duration(placement.seconds),
        create_cell(format_number(intensity) if intensity else None, "no FLOP count"),
        create_cell(format_quantity(rate, "FLOP/s") if rate else None, "no FLOP count"),
        create_cell(placement.bound, placement.reason),
        _create_meter(placement.share) if placement.share else create_cell(None, placement.reason),
    ]


def _summarize_placements(placements: Sequence[Placement]) -> tuple[list[tuple[str, str]], Message]:
    """Return the headline figures, and a message that names the operator with the largest possible saving."""
    total_s = sum(each.seconds for each in placements)
    savings = [(each.seconds * max(0.0, 1 - each.share), each) for each in placements if each.share]
    if not savings:
        return [], Message("neutral", "No operator could be placed. Record the trace with shapes.")
    labels = {"compute": "compute-bound", "memory": "memory-bound", None: "not placed"}
    durations = {bound: sum(each.seconds for each in placements if each.bound == bound) for bound in labels}
    figures = [(format_precise_duration(total_s), "in operators over the whole trace")]
    figures += [(f"{time_s / total_s:.0%}", labels[bound]) for bound, time_s in durations.items() if time_s]
    saving_s, worst = max(savings, key=lambda pair: pair[0])
    text = f"{sanitize_text(worst.name, 60)} has the most to gain: it runs at {worst.share:.0%} of its "
    text += f"{worst.bound} ceiling, and reaching that would save {saving_s / total_s:.0%} of the time."
    return figures, Message("info", text if saving_s else "Every placed operator is at its ceiling.")


@register_view(BenchComparison)
def build_comparison_view(comparison: BenchComparison) -> ResultView:
    """Describe how run B differs from run A."""
    runs = {"A": comparison.a, "B": comparison.b}
    messages = [
        Message(_JUDGEMENT_LEVELS[judgement], f"{phrase} {format_list('test', names)}.")
        for judgement, phrase in _JUDGEMENT_PHRASES.items()
        if (names := comparison.named(judgement))
    ]
    contention_messages = [
        message._replace(text=f"Run {label}: {message.text}")
        for label, run in runs.items()
        for message in health_checks.list_contention_messages(run)
    ]
    if not messages:
        if same_count := len(comparison.named("same")):
            text = f"No change beyond noise in {format_count(same_count, 'test')}."
            messages = [Message("neutral" if contention_messages else "good", text)]
        else:
            messages = [Message("neutral", "The runs have no timed test in common.")]
    run_rows = [
        [label, run.device.name, run.verdict, _format_environment(run)] for label, run in runs.items()
    ]
    change_rows = [
        _build_change_row(each)
        for each in comparison.changes
        if each.judgement or (each.a and each.b) or each.a_status != each.b_status != "not run"
    ]
    return ResultView(
        "Benchmark B against A",
        messages=[*messages, *contention_messages],
        tables=[
            Table(["", "Device", "Verdict", "Environment"], run_rows),
            Table(["Test", "A", "B", "B against A", "Size"], change_rows),
        ],
    )


def _build_change_row(change: Change) -> list[str | Cell]:
    sides = (change.a, change.a_status), (change.b, change.b_status)
    values = [status if value is None else format_quantity(value, change.unit) for value, status in sides]
    words = [str(change.judgement or "")]
    if change.speedup and change.judgement == "same":
        words.append(f"({round(100 * change.speedup) - 100:+}%)")
    elif change.speedup:
        words.insert(0, f"{max(change.speedup, 1 / change.speedup):.2f}×")
    dash = Cell(DASH, "the runs have no size in common")
    level = _JUDGEMENT_LEVELS.get(change.judgement or "same")
    return [
        change.name,
        *values,
        Cell(" ".join(words), level=level) if words[0] else dash,
        change.size or dash,
    ]
