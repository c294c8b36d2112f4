"""Tests of the size and validity of dashboard frames and images."""

import json
import re
import struct
import xml.etree.ElementTree as ET
from base64 import b64decode

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wincore_nb as wc
from tests.training import create_finished_run, create_step_rows, train_new_model
from wincore_nb.record import Event, Rows, TableSchema
from wincore_nb.record.schema import HARDWARE_COLUMNS, METRIC_COLUMNS, PHASES, STEP_COLUMNS
from wincore_nb.views.dashboard import FINAL_POINTS, LIVE_POINTS, build_dashboard
from wincore_nb.views.html import render_result, render_run
from wincore_nb.views.svg import render_svg


def create_metric_rows(name, steps, values, **columns):
    table = TableSchema("metrics", name, METRIC_COLUMNS)
    return Rows.from_columns(
        table, len(steps), {"step": steps, "time": 0, "value": values, "nonfinite": 0, **columns}
    )


def get_panel(run, panel_id):
    return next(panel for panel in build_dashboard(run, FINAL_POINTS).panels if panel.id == panel_id)


def create_large_run(steps=25_600):
    """Create a run with 5 optimizers, 3,000 layers, 8 GPUs, 40 metrics, many NaNs and long names."""
    generator, entries = np.random.default_rng(0), []
    for i in range(5):
        columns = {name: generator.random(steps) for name in ("loss", "grad_norm", "lr")}
        columns |= {f"{phase}_s": 0.002 * generator.random(steps) for phase in PHASES}
        columns["loss"][::997] = np.nan
        entries.append(
            create_step_rows(0, steps, TableSchema("steps", f"Optimizer {i}", STEP_COLUMNS), **columns)
        )
    layers = TableSchema(
        "layers", "Optimizer 0", ("step", *(f"model.{'block.' * 20}{i}" for i in range(3000)))
    )
    entries.append(Rows(layers, np.column_stack([np.arange(64), generator.random((64, 3000))])))
    devices = {
        key: {"label": key, "name": "A long name for a GPU processor", "missing": {}} for key in ["cpu"]
    }
    devices |= {f"gpu:{i}": {**devices["cpu"], "label": f"cuda:{i}"} for i in range(8)}
    entries.append(Event("fact", {"devices": devices, "gpu": 0}))
    for key in devices:
        values = np.column_stack(
            [np.linspace(0, 0.01 * steps, 512), 50 + generator.random((512, len(HARDWARE_COLUMNS) - 1))]
        )
        entries.append(Rows(TableSchema("hardware", key, HARDWARE_COLUMNS), values))
    for i in range(40):
        name = f"{'val_loss_' * (i < 3)}{'metric' * 30}{i}"
        entries.append(create_metric_rows(name, np.arange(128), generator.random(128)))
    return create_finished_run(entries, "n" * 500)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4, 8])
def test_largest_dashboard_stays_within_size_limits(ranks, monkeypatch):
    monkeypatch.setenv("WINCORE_RUN_ID", "crowded")
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        run = create_large_run(25_600 if rank == 0 else 3200)
    run = wc.load_run(run.path) if ranks > 1 else run
    assert len(build_dashboard(run, LIVE_POINTS).encode_frame()) <= 32_000
    assert len(json.dumps([render_run(run), repr(run)])) < 190_000 + 40 * 5000  # each metric has a chart


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.lists(st.floats(), min_size=1, max_size=30), st.text(max_size=20))
def test_arbitrary_values_and_names_produce_valid_svg_and_frames(values, name):
    metric = create_metric_rows(name, [0], values[:1])
    run = create_finished_run(
        [create_step_rows(0, len(values), loss=values, grad_norm=np.abs(values), lr=values), metric], name
    )
    dashboard = build_dashboard(run, FINAL_POINTS)
    for panel in dashboard.panels:
        paths = [path.get("d") for path in ET.fromstring(render_svg(panel)).iterfind(".//{*}path")]
        assert paths and "nan" not in "".join(paths) and "inf" not in "".join(paths)
    frame = dashboard.encode_frame()
    header = json.loads(frame[4 : 4 + struct.unpack_from("<I", frame)[0]], parse_constant=pytest.fail)
    assert [panel["id"] for panel in header["panels"]] == [panel.id for panel in dashboard.panels]


def test_step_time_bar_sums_alternating_optimizers():
    def create_optimizer_rows(key, step_s, offset_s):
        columns = {f"{phase}_s": step_s * (phase == "forward") for phase in PHASES}
        times = 0.04 * np.arange(400) + offset_s
        return create_step_rows(
            0, 400, TableSchema("steps", key, STEP_COLUMNS), time=times, step_s=step_s, **columns
        )

    run = create_finished_run(
        [create_optimizer_rows("critic", 0.03, 0.03), create_optimizer_rows("generator", 0.01, 0.04)]
    )
    (bars,) = next(panel for panel in build_dashboard(run, LIVE_POINTS).panels if panel.id == "time").traces
    np.testing.assert_allclose(bars.y[1:], 40, rtol=0.01)
    assert (run.status().steps, run.status().step_s) == (400, pytest.approx(0.04))


def test_slow_untimed_steps_are_not_attributed_to_phases():
    is_timed = np.arange(4000) % 10 == 0
    phases = {f"{phase}_s": np.where(is_timed, 0.01 * (phase == "forward"), np.nan) for phase in PHASES}
    step_s = np.where(np.arange(4000) % 10 == 5, 0.31, 0.01)
    run = create_finished_run([create_step_rows(0, 4000, step_s=step_s, **phases)])
    heights_ms = {trace.name: trace.y.mean() for trace in get_panel(run, "time").traces}
    assert heights_ms == {"forward": pytest.approx(10), "not split": pytest.approx(30, rel=0.05)}


def test_unnamed_sweep_shows_start_time_and_differing_hyperparameter():
    with wc.watch(quiet=True) as run:
        for lr in (0.1, 0.003):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr)
            for _ in range(3):
                model(torch.ones(2)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert [trace.name for trace in get_panel(run, "loss").traces] == [
        "trial 0 (lr 0.1)",
        "trial 1 (lr 0.003)",
    ]
    assert re.search(r"Run of \d{4}-\d\d-\d\d \d\d:", build_dashboard(run, LIVE_POINTS).header_html)


def test_report_rejects_non_html_path():
    run = create_finished_run([create_step_rows(0, 5, loss=1.0)])
    with pytest.raises(ValueError, match=r"\.html"):
        wc.report(run, run.path / "rank0.wcr")
    assert wc.report(run.path) == run.path / "report.html"


def create_validated_run(training_loss, validation_loss, epoch_steps=100, other_entries=()):
    steps, epochs = np.arange(len(training_loss)), np.arange(len(validation_loss))
    step_rows = create_step_rows(0, len(steps), loss=training_loss, epoch=steps // epoch_steps)
    metric = create_metric_rows("val_loss", (epochs + 1) * epoch_steps - 1, validation_loss, epoch=epochs)
    return create_finished_run([step_rows, metric, *other_entries])


def test_validation_loss_shares_linear_axis_and_best_is_marked():
    panel = get_panel(create_validated_run(np.geomspace(2, 1e-5, 400), [0.9, 0.82, 1.4, 1.92]), "loss")
    (best,) = (trace for trace in panel.traces if trace.kind == "best")
    assert (best.x.tolist(), best.y.tolist(), best.name) == ([199], [0.82], "best 0.82, epoch 1")
    assert [axis.log for axis in panel.axes] == [False]


def test_validation_loss_gets_own_axis_if_training_loss_is_far_larger():
    panel = get_panel(create_validated_run(np.geomspace(500, 1e-2, 400), [0.9, 0.82, 1.4, 1.92]), "loss")
    assert [axis.log for axis in panel.axes] == [True, False]
    assert "val_loss (right axis)" in [trace.name for trace in panel.list_legend_traces() if trace.axis]


@pytest.mark.parametrize(("epoch_steps", "step_count"), [(100, 450), (1234, 10_000), (1, 30), (3, 20_001)])
def test_epoch_scale_has_each_epoch_at_its_last_step(epoch_steps, step_count):
    run = create_validated_run(np.ones(step_count), [1.0], epoch_steps)
    scale, epochs = build_dashboard(run, LIVE_POINTS).epoch_scale, np.arange(step_count // epoch_steps)
    steps = np.interp(epochs, scale.epochs, scale.steps)
    np.testing.assert_allclose(
        steps, (epochs + 1) * epoch_steps - 1, atol=epoch_steps if epoch_steps == 3 else 1e-6
    )


def test_run_within_first_epoch_has_no_epoch_scale():
    assert build_dashboard(create_validated_run(np.ones(50), [1.0]), LIVE_POINTS).epoch_scale is None


def test_saved_html_has_titled_image_of_every_metric_and_its_time():
    metrics = [create_metric_rows(f"metric {i}", [0, 9], [1, 2]) for i in range(7)]
    html = render_run(create_validated_run(np.ones(400), [1, 0.5, 2], other_entries=metrics))
    images = [b64decode(image).decode() for image in re.findall(r"base64,([^\"]+)", html)]
    assert all(sum(f">metric {i}<" in image for image in images) == 1 for i in range(7))
    assert all(
        text in images[0] for text in ("Training and validation loss", "best 0.5, epoch 1", ">epoch 3<")
    )
    assert re.search(
        r"Correctness:.*Speed:.*Checks \(\d+\).*Snapshot taken \d{4}-\d\d-\d\d \d\d:", html, re.S
    )


def test_unmeasured_intervals_are_not_drawn_as_solid_lines():
    grad_norm = np.where(np.arange(300) % 37 == 0, 1.0, np.nan)
    times = [*range(10), *range(100, 110)]
    samples = Rows.from_columns(
        TableSchema("hardware", "cpu", HARDWARE_COLUMNS), 20, {"time": times, "utilization": 50}
    )
    run = create_finished_run([create_step_rows(0, 300, loss=1.0, grad_norm=grad_norm, grad_nonfinite=0)])
    assert get_panel(run, "gradients").traces[1].has_gaps and not get_panel(run, "loss").traces[1].has_gaps
    paths = ET.fromstring(render_svg(get_panel(create_finished_run([samples]), "host"))).findall(".//{*}path")
    assert paths[-1].get("d").count("M") == 2


def test_band_does_not_fill_unmeasured_intervals():
    steps = np.arange(8000)
    grad_norm = np.where(steps % 2000 < 100, 1.0 + steps % 2, np.nan)
    run = create_finished_run([create_step_rows(0, 8000, grad_norm=grad_norm, grad_nonfinite=0)])
    band = ET.fromstring(render_svg(get_panel(run, "gradients"))).find(".//{*}path[@fill-opacity]")
    assert re.fullmatch(r"(M[\d.,]+V[\d.]+)+", band.get("d"))


def test_gantt_zoom_width_ignores_small_layer():
    def get_zoom_width_px(first_duration):
        durations = [first_duration, 1, 1, 1]
        simulation = wc.multigpu.pipeline_schedule("1f1b", stages=4, microbatches=32, forward=durations)
        return int(re.search(r"--zoomed:(\d+)px", render_result(simulation))[1])

    assert get_zoom_width_px(0.001) <= get_zoom_width_px(1) < 4000


@pytest.mark.slow
def test_sweep_draws_every_trial_and_ranks_them():
    with wc.watch(quiet=True) as run:
        for index in range(6):
            train_new_model()
            run.log(val_loss=abs(index - 1) + 0.5)
    dashboard = build_dashboard(run, FINAL_POINTS)
    for panel in dashboard.panels[:2]:
        assert [trace.name for trace in panel.traces] == [f"trial {index}" for index in range(6)]
    assert "trial 1 wins" in dashboard.header_html and next(iter(dashboard.tabs)) == "Trials"
    assert "trial 5" in dashboard.footer_html


def test_compact_frame_names_tabs_and_omits_their_charts():
    run = create_large_run(3200)
    compact, expanded = (build_dashboard(run, points) for points in (LIVE_POINTS, FINAL_POINTS))
    assert list(compact.tabs) == list(expanded.tabs)
    assert {panel.tab for panel in expanded.panels} == {None, "Metrics", "Layers", "Hardware"}
    assert [panel.id for panel in compact.panels] == [each.id for each in expanded.panels if not each.tab]
