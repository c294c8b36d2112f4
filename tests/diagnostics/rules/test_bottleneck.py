"""Verdicts for loops with an injected bottleneck. On a GPU, CUDA events give the expected fraction."""

import io
import time

import numpy as np
import pytest
import torch
from torch import nn

import wincore_nb as wc
from tests.training import create_finished_run, create_loader, create_mlp, create_step_rows, train_model
from wincore_nb.diagnostics import TrainingMonitor

FRACTION_TOLERANCE = 0.05


@pytest.mark.slow
def test_compilation_and_checkpoints_are_excluded_from_steady_steps():
    class SlowFile(io.BytesIO):
        def flush(self):
            time.sleep(0.2)

    torch._dynamo.reset()
    model = create_mlp()
    model.register_forward_hook(torch.compiler.disable(lambda *_: time.sleep(0.005)))
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, backend="eager")
    batches = create_loader(120)
    with wc.watch(quiet=True) as run:
        for epoch in range(3):
            train_model(compiled if epoch else model, optimizer, batches)
            torch.save(model.state_dict(), SlowFile())
    report, frame = run.bottleneck_report(), run.to_frame()
    assert (report.verdict, report.code) == ("checkpoint-bound", "")
    assert report.advice == "Save less often, save only the trained parameters, or write to a faster disk."
    assert report.compute_seconds > report.total_seconds / 2 and report.apart_seconds["checkpoint"] > 0.59
    assert (
        frame.step[frame.compiled].tolist() == [15]
        and report.apart_seconds["compilation"] == frame.step_s[15]
    )
    assert report.steps == 45 - 2 - 2


def test_compilation_without_graph_is_flagged():
    model, identity = (
        create_mlp(),
        torch.compile(lambda x: x if torch.is_tensor(x) else None, backend="eager"),
    )
    batches = ((identity(x) if step >= 5 else x, y) for step, (x, y) in enumerate(create_loader(80)))
    with wc.watch(quiet=True) as run:
        train_model(model, torch.optim.SGD(model.parameters(), 0.1), batches)
    frame = run.to_frame()
    assert frame.step[frame.compiled].tolist() == [5]


@pytest.mark.parametrize(
    ("step_count", "gpu_lag_s", "sync_s", "verdict"),
    [
        (300, 2e-5, 0, "launch-bound"),
        (300, 2e-5, 3e-5, "launch-bound"),
        (300, 5e-3, 0, "compute-bound"),
        (300, 4e-4, 4e-4, "unknown"),
        (300, 8e-4, 8e-4, "compute-bound"),
        (40, 2e-5, 0, "unknown"),
    ],
)
def test_gpu_verdict_without_utilization(step_count, gpu_lag_s, sync_s, verdict):
    # The timed steps take over 1,024 us and the others less, which puts them in different buckets.
    is_timed = np.arange(step_count) % 5 == 0
    phases = {"data_s": 0, "h2d_s": 0, "forward_s": 4e-4, "backward_s": 4e-4, "optimizer_s": 3e-4}
    timed = phases | {"other_s": 1e-4, "gpu_lag_s": gpu_lag_s, "sync_s": sync_s}
    columns = {name: np.where(is_timed, value, np.nan) for name, value in timed.items()}
    rows = create_step_rows(0, step_count, step_s=np.where(is_timed, 1.2e-3, 1e-3), **columns)
    run = create_finished_run([rows])
    assert run.bottleneck_report().verdict == verdict and run.issues == []


def test_too_few_steps_give_unknown():
    model = create_mlp()
    with wc.watch(quiet=True) as run:
        train_model(model, torch.optim.SGD(model.parameters(), 0.1), create_loader(32, wait_s=0.02))
    assert run.bottleneck_report()["verdict"] == "unknown" and run.issues == []


@pytest.mark.parametrize("chunk_size", [1, 7, 32])
@pytest.mark.parametrize("stalled_steps, verdict", [([20], "input-bound"), ([10, 20, 30], "other-bound")])
def test_single_stall_does_not_decide_the_verdict(stalled_steps, verdict, chunk_size):
    other_s = np.where(np.isin(np.arange(32), stalled_steps), 0.6, 0.0)
    chunks = [(start, other_s[start : start + chunk_size]) for start in range(0, 32, chunk_size)]
    report = create_finished_run(
        create_step_rows(start, len(chunk), data_s=0.01, other_s=chunk, step_s=chunk + 0.011)
        for start, chunk in chunks
    ).bottleneck_report()
    assert report.verdict == verdict
    assert report.total_seconds + sum(report.apart_seconds.values()) == pytest.approx(other_s.sum() + 0.352)


@pytest.mark.parametrize(
    ("slow_steps", "verdict", "expected_s"),
    [([10, 20, 30, 40], "other-bound", 1.2), ([20], "compute-bound", 0), ([], "compute-bound", 0)],
)
def test_recurring_code_between_epochs_is_other_bound(slow_steps, verdict, expected_s):
    steps = np.arange(50)
    other_s, data_s = 0.3 * np.isin(steps, slow_steps), np.where(steps % 10 == 0, 1e-4, 0)
    phases = {"data_s": data_s, "loader_start_s": data_s, "forward_s": 0.004, "other_s": other_s}
    rows = create_step_rows(0, 50, step_s=data_s + 0.004 + other_s, **phases)
    report = create_finished_run([rows]).bottleneck_report()
    assert (report.verdict, report.lost_seconds) == (verdict, pytest.approx(expected_s))


@pytest.mark.parametrize("chunk_size", [1, 30, 1000])
def test_densely_sampled_first_steps_stand_only_for_themselves(chunk_size):
    steps = np.arange(1000)
    data_s = np.where(steps < 20, 0.001, 0.008)
    timed_data_s = np.where((steps < 20) | (steps % 100 == 19), data_s, np.nan)
    chunks = [(start, timed_data_s[start : start + chunk_size]) for start in range(0, 1000, chunk_size)]
    report = create_finished_run(
        create_step_rows(start, len(chunk), data_s=chunk, forward_s=0.01 - chunk, step_s=0.01)
        for start, chunk in chunks
    ).bottleneck_report()
    assert report.data_fraction == pytest.approx(data_s.mean() / 0.01, abs=0.005)


@pytest.mark.parametrize(
    "waits_s, codes",
    [([0.012], []), ([0.012] * 3, []), ([3.0], []), ([0.03] * 6, ["dataloader_bottleneck"])],
)
def test_isolated_data_stall_is_not_an_issue(waits_s, codes):
    data_s = np.pad(waits_s, (8 - len(waits_s), 0))
    run = create_finished_run([create_step_rows(0, 8, data_s=data_s, forward_s=0.001, step_s=data_s + 0.001)])
    assert run.bottleneck_report().verdict == "input-bound"
    assert [issue.code for issue in run.issues] == codes


def delay_worker_start(worker):
    time.sleep(0.3)


class SlowFirstCollate:
    """Delays each worker's first batch, without a `worker_init_fn`."""

    has_started = False

    def __call__(self, samples):
        if not self.has_started:
            self.has_started = True
            time.sleep(0.3)
        return torch.utils.data.default_collate(samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        (
            {"collate_fn": SlowFirstCollate()},
            "import wincore_nb as wc\nloader = wc.memory.make_loader(loader, persistent_workers=True)"
            "  # replace `loader` with your DataLoader's variable",
        ),
        ({"worker_init_fn": delay_worker_start}, ""),  # persistent workers would call it only once
    ],
    ids=["collate_fn", "worker_init_fn"],
)
def test_worker_restarts_are_input_bound(options, expected_code):
    model, batches = create_mlp(), create_loader(num_workers=1, **options)
    with wc.watch(quiet=True) as run:
        train_model(
            model, torch.optim.SGD(model.parameters(), 0.1), (batch for _ in range(3) for batch in batches)
        )
    report = run.bottleneck_report()
    assert (report.verdict, report.code) == ("input-bound", expected_code)
    assert "restart for every epoch" in report.advice
    assert report.lost_seconds > 0.59 > report.data_seconds


def test_gpu_timer_without_gpu_adds_note(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with TrainingMonitor() as monitor, monitor.gpu_timer():
        pass
    assert (
        monitor.bottleneck_report()["gpu_busy_seconds"] is None and "measured nothing" in monitor.run.notes[0]
    )


class GpuLoop:
    """A few milliseconds of matrix multiplication per step, with optional callbacks that add overhead."""

    def __init__(self, width=4096, depth=3):
        self.model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).cuda().bfloat16()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-6)
        self.x = torch.randn(4 * width, width, device="cuda", dtype=torch.bfloat16)

    def run_step(self, before=None, after=None, events=None):
        if before:
            before()
        if events:
            events[0].record()
        loss = self.model(self.x).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if events:
            events[1].record()
        if after:
            after(loss)

    def measure_step_seconds(self, steps=30, **callbacks):
        self.run_step(**callbacks)
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            self.run_step(**callbacks)
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    def measure_wait_fraction(self, steps=60, **callbacks):
        """Measure with the callbacks, since a GPU that never waits slows down at its power limit."""
        events = [(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(steps + 1)]
        for pair in events:
            self.run_step(events=pair, **callbacks)
        torch.cuda.synchronize()
        busy_ms = sum(start.elapsed_time(end) for start, end in events[:-1])
        return 1 - busy_ms / events[0][0].elapsed_time(events[-1][0])

    def build_report(self, **callbacks):
        """Return the report, and the measured fraction of the time for which the GPU waits."""
        self.measure_step_seconds(**callbacks)
        step_s, wait_fraction = (
            self.measure_step_seconds(**callbacks),
            self.measure_wait_fraction(**callbacks),
        )
        with wc.watch(quiet=True) as run:
            self.measure_step_seconds(int(3.5 / step_s), **callbacks)
        report = run.bottleneck_report()
        print(
            f"expected {wait_fraction:.1%}: {report} busy {report.gpu_busy_fraction} "
            f"sync {report.sync_seconds}"
        )
        return report, wait_fraction


def spin_host(seconds):
    deadline_s = time.perf_counter() + seconds
    while time.perf_counter() < deadline_s:
        pass


def get_lost_fraction(report):
    return report.lost_seconds / report.total_seconds


@pytest.mark.gpu
def test_compute_bound_even_with_a_harmless_sync():
    for callbacks in ({}, {"after": lambda loss: loss.item()}):
        report, _ = GpuLoop().build_report(**callbacks)
        assert report.verdict == "compute-bound" and report.gpu_busy_fraction > 0.85


@pytest.mark.gpu
def test_input_bound_fraction_matches_gpu_wait():
    batches = iter(create_loader(8 * 5000, wait_s=0.015))
    report, wait_fraction = GpuLoop().build_report(before=lambda: next(batches))
    assert report.verdict == "input-bound" and report.data_fraction == pytest.approx(
        wait_fraction, abs=FRACTION_TOLERANCE
    )


@pytest.mark.gpu
def test_transfer_bound():
    large = torch.randn(2**25)
    report, wait_fraction = GpuLoop().build_report(before=lambda: large.to("cuda"))
    assert report.verdict == "transfer-bound" and get_lost_fraction(report) == pytest.approx(
        wait_fraction, abs=FRACTION_TOLERANCE
    )


@pytest.mark.gpu
def test_other_bound():
    report, wait_fraction = GpuLoop().build_report(after=lambda loss: spin_host(0.02))
    assert report.verdict == "other-bound" and get_lost_fraction(report) == pytest.approx(
        wait_fraction, abs=FRACTION_TOLERANCE
    )


@pytest.mark.gpu
def test_sync_bound_names_the_line():
    def log(loss):
        value = loss.item()
        spin_host(0.004)  # this would overlap with GPU work without the sync above
        return value

    report, wait_fraction = GpuLoop().build_report(after=log)
    assert report.verdict == "sync-bound" and get_lost_fraction(report) == pytest.approx(
        wait_fraction, abs=FRACTION_TOLERANCE
    )
    assert "value = loss.item()" in report.advice and report.sync_lines[0]["file"] == "test_bottleneck.py"


@pytest.mark.gpu
def test_launch_bound_in_a_watch_and_under_gpu_timer():
    loop = GpuLoop(width=512, depth=30)
    report, _ = loop.build_report()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loop.run_step()
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    graph.replay(), start.record(), graph.replay(), end.record(), end.synchronize()
    idle = 1 - start.elapsed_time(end) / 1000 / (report.total_seconds / report.steps)
    with TrainingMonitor() as monitor:
        for _ in range(4):
            with monitor.gpu_timer():
                loop.run_step()
    timed = monitor.bottleneck_report()
    print(f"idle by graph replay {idle:.1%}, by gpu_timer {1 - timed.gpu_busy_fraction:.1%}")
    assert report.verdict == timed.verdict == "launch-bound"
    assert get_lost_fraction(report) == pytest.approx(idle, abs=FRACTION_TOLERANCE)
    assert timed.gpu_busy_seconds / 3 == pytest.approx(start.elapsed_time(end) / 1000, rel=0.25)
    assert [issue.code for issue in monitor.issues] == ["gpu_launch_stall"]


@pytest.mark.gpu
def test_gpu_timer_measures_gaps_inside_block():
    loop = GpuLoop()
    loop.measure_step_seconds()
    busy_fractions = []
    with TrainingMonitor() as monitor:
        for _ in range(4):
            with monitor.gpu_timer():
                events = [torch.cuda.Event(True) for _ in range(4)]
                for start, end, gap_s in ((*events[:2], 0.03), (*events[2:], 0)):
                    start.record(), loop.run_step(), loop.run_step(), end.record(), end.synchronize()
                    spin_host(gap_s)
            busy_fractions.append(1 - events[1].elapsed_time(events[2]) / events[0].elapsed_time(events[3]))
    assert monitor.bottleneck_report()["gpu_busy_fraction"] == pytest.approx(
        sum(busy_fractions[1:]) / 3, abs=FRACTION_TOLERANCE
    )
