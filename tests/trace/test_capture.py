import json
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import optimizer as hooks
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

import wincore_nb as wc
from tests.trace import loops
from tests.trace.loops import trace_function
from wincore_nb.trace import capture_plan, step_capture

pytestmark = pytest.mark.usefixtures("gc_disabled")


def count_calls(trace, name):
    return sum(each.calls for each in trace.operators() if each.name == name)


def list_step_numbers(trace):
    frame = trace.timeline().to_frame()
    return [int(name.split("#")[1]) for name in frame[frame.lane == "Steps"].name]


def train_model(steps, device="cpu", profiler_states=None):
    model, optimizer = loops.create_model_and_optimizer(8, 1, device)
    for _ in range(steps):
        loops.run_step(model(torch.randn(4, 8, device=device)).square().sum(), optimizer)
        if profiler_states is not None:
            profiler_states.append(torch.autograd._profiler_enabled())
    return model


def get_patched_globals():
    registered = dict(hooks._global_optimizer_pre_hooks), dict(hooks._global_optimizer_post_hooks)
    loading = DataLoader.__iter__, _BaseDataLoaderIter.__next__
    return registered, loading, sys.gettrace(), torch.autograd._profiler_enabled(), sys._getframe(1).f_trace


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "verdict"),
    [
        (loops.train_with_slow_loader, "input-bound"),
        (loops.train_with_slow_logging, "other-bound"),
        (loops.train_with_large_matmuls, "compute-bound"),
    ],
)
def test_injected_bottleneck_gets_verdict_and_line(loop, verdict, device):
    summary = trace_function(loop, device, steps=3, warm_up=2).summary()
    assert summary["verdict"] == verdict and summary["line"].endswith("# bottleneck"), summary
    assert summary["steps"] == 3 and (summary["kernel_count"] > 0) == (device == "cuda")


@pytest.mark.windows
def test_profiler_records_only_steady_state_steps(device, capfd):
    profiler_states, ready = [], []
    with wc.trace.profile(on_ready=lambda trace: ready.append(len(profiler_states))) as profile:
        train_model(30, device, profiler_states)
    assert (
        list_step_numbers(profile.trace) == [3, 4, 5, 6, 7] and count_calls(profile.trace, "aten::addmm") == 5
    )
    assert profiler_states == [True] * 7 + [False] * 23 and ready in ([12], [7])
    frame = profile.trace.to_frame()
    assert frame.step_s.tolist() == pytest.approx(frame.iloc[:, 2:].sum(axis=1).tolist())
    assert capfd.readouterr().err == ""


def test_profiling_preserves_weights_and_rng_state(device):
    torch.manual_seed(0)
    expected = train_model(15, device)[0].weight, torch.rand(3)
    torch.manual_seed(0)
    with wc.trace.profile():
        weight = train_model(15, device)[0].weight
    assert torch.equal(weight, expected[0]) and torch.equal(torch.rand(3), expected[1])


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("steps", [0, 5, 20])
@pytest.mark.windows
def test_profile_restores_patched_globals(steps, error):
    before = get_patched_globals()
    with pytest.raises(error) if error else warnings.catch_warnings(), wc.trace.profile() as profile:
        train_model(steps)
        if error:
            raise error
    assert get_patched_globals() == before
    if steps:
        assert count_calls(profile.trace, "aten::addmm") == min(5, steps - 1)


@pytest.mark.parametrize(("step_count", "expected_steps"), [(1, [0]), (3, [1, 2]), (7, [2, 3, 4, 5, 6])])
def test_short_loop_records_last_steps_with_note(step_count, expected_steps):
    trace = trace_function(train_model, step_count)
    assert list_step_numbers(trace) == expected_steps and "may include warm-up" in str(trace)


def test_step_includes_all_optimizers_and_micro_batches():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    model, second = loops.create_model_and_optimizer(8, 1, "cpu")
    first = Child(model.parameters())
    with wc.trace.profile(steps=2, warm_up=1) as profile:
        for _ in range(4):
            for _ in range(3):
                model(torch.ones(4, 8)).sum().backward()
            first.step()
            second.step()
    assert profile.trace.summary()["steps"] == 2 and count_calls(profile.trace, "aten::addmm") == 6


@pytest.mark.windows
def test_block_without_optimizer_is_traced_by_line(device):
    x = torch.ones(64, 64, device=device)
    with wc.trace.profile() as profile:
        x.sin()
        x.cos()
    lines = {each.name: each.line.split("  ")[1] for each in profile.trace.operators()}
    assert (
        lines == {"aten::sin": "x.sin()", "aten::cos": "x.cos()"} and profile.trace.summary()["steps"] is None
    )


def test_inference_loop_is_traced_by_batch():
    batches = iter(DataLoader(loops.SlowDataset(0.005), 8))
    next(batches)
    with wc.trace.profile(steps=4, warm_up=1) as profile:
        for x in batches:
            x.sin()
    assert (
        count_calls(profile.trace, "aten::sin") == 4 and profile.trace.summary()["verdict"] == "input-bound"
    )


def test_long_setup_pauses_profiler(monkeypatch):
    monkeypatch.setattr(step_capture, "_MAX_WARM_UP_TICKS", 200)

    def run_setup_then_train(then_steps):
        for _ in range(5000):
            torch.ones(1).sin()
        train_model(then_steps)

    trace = trace_function(run_setup_then_train, 0)
    assert 50 < count_calls(trace, "aten::sin") < 200 and "Only the first" in str(trace)
    assert (
        list_step_numbers(trace := trace_function(run_setup_then_train, 9)) == [3, 4, 5, 6, 7]
        and count_calls(trace, "aten::addmm") == 5
    )
    assert list_step_numbers(trace_function(train_model, 200, warm_up=150, steps=2)) == [150, 151]
    assert not torch.autograd._profiler_enabled()


def test_large_steps_reduce_step_count_and_skip_warm_up(monkeypatch):
    monkeypatch.setattr(capture_plan, "_TARGET_COST_UNITS", 8)  # a step has two module calls and two tensors
    recorded = []
    with wc.trace.profile(warm_up=4) as profile:
        model, optimizer = loops.create_model_and_optimizer(8, 1, "cpu")
        for _ in range(9):
            recorded.append(profile._session.is_collecting)
            loops.run_step(model(torch.ones(8)).sum(), optimizer)
    assert recorded == [True, False, False, True, True, True, False, False, False]
    assert list_step_numbers(profile.trace) == [4, 5] and "--steps N records more" in str(profile.trace)
    assert list_step_numbers(trace_function(train_model, 9, steps=4)) == [3, 4, 5, 6]
    assert "Only 1 step" in str(trace := trace_function(train_model, 2)) and list_step_numbers(trace) == [0]


def test_lines_are_recorded_without_torch_calls():
    with wc.trace.profile() as profile:
        time.sleep(0.001)
    assert any(each.line.endswith("time.sleep(0.001)") for each in profile.trace.lines())


def test_backward_operator_has_forward_line(device):
    weight = nn.Parameter(torch.ones(64, 64, device=device))
    with wc.trace.profile() as profile:
        y = weight.tanh()
        y.sum().backward()
    (line,) = [each.line for each in profile.trace.operators() if each.name == "aten::tanh_backward"]
    assert line.startswith("backward of test_capture.py:") and line.endswith("y = weight.tanh()")


@pytest.mark.slow
def test_warm_up_drains_prefetch_queue(device):
    model, optimizer = loops.create_model_and_optimizer(8, 1, device)
    with wc.trace.profile() as profile:
        for step, x in enumerate(DataLoader(loops.SlowDataset(0.025), 4, num_workers=2)):
            time.sleep(0.3 * (step == 0))
            loops.run_step(model(x.to(device)).sum(), optimizer)
    assert (
        list_step_numbers(profile.trace) == list(range(5, 11)) and profile.trace.verdict.name == "input-bound"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_worker_is_not_traced():
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    with wc.trace.profile():
        (is_untraced,) = DataLoader([1], collate_fn=lambda batch: sys.gettrace() is None, **options)
    assert is_untraced


def test_profiler_stops_in_code_after_short_loop(monkeypatch):
    monkeypatch.setattr(step_capture, "_MAX_WARM_UP_TICKS", 300)
    with wc.trace.profile() as profile:
        train_model(5)
        for _ in range(1000):
            pass
        assert list_step_numbers(profile.trace) == [1, 2, 3, 4] and not torch.autograd._profiler_enabled()
    frame = profile.trace.timeline().to_frame()
    ends = (frame.start_s + frame.seconds).groupby(frame.kind).max()
    assert ends["annotation"] == pytest.approx(ends["step"], abs=1e-8)


def test_profiling_causes_no_graph_break_or_recompilation():
    graphs = []
    model, optimizer = loops.create_model_and_optimizer(8, 2, "cpu")
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with wc.trace.profile() as profile:
        for _ in range(15):
            loops.run_step(compiled(torch.ones(4, 8)).sum(), optimizer)
    assert any("compiled(torch.ones" in each.line for each in profile.trace.lines())
    assert len(graphs) == 1 and count_calls(profile.trace, "aten::addmm") == 10


def test_profile_and_watch_record_concurrently(device):
    with wc.watch() as run:
        trace = trace_function(train_model, 20, device)
    assert len(run.to_frame()) == 20 and not run.notes and count_calls(trace, "aten::addmm") == 5
    assert "A watch was active" in str(trace)


def test_export_round_trips(tmp_path, device):
    trace = trace_function(train_model, 15, device)
    for name in ("a.json", "b.json.gz"):
        reloaded = wc.trace.load(trace.export(tmp_path / name))
        assert reloaded.summary() == trace.summary() and reloaded.operators() == trace.operators()


def test_exported_events_nest_on_every_track(tmp_path):
    def train_short_epoch():
        model, optimizer = loops.create_model_and_optimizer(8, 1, "cpu")
        for x in DataLoader(loops.SlowDataset(0), 16):
            loops.run_step(model(x).sum(), optimizer)

    file = trace_function(train_short_epoch, steps=2, warm_up=0).export(tmp_path / "t.json")
    events = [event for event in json.loads(file.read_bytes())["traceEvents"] if event["ph"] == "X"]
    open_until = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        ends = open_until.setdefault((event["pid"], event["tid"]), [])
        ends[:] = [end for end in ends if end > event["ts"] + 0.002]
        assert all(event["ts"] + event["dur"] < end + 0.002 for end in ends), event
        ends.append(event["ts"] + event["dur"])
    assert len(open_until) == 3


def test_wait_in_closure_is_not_optimizer_time(device):
    model, optimizer = loops.create_model_and_optimizer(8, 1, device)

    def compute_loss():
        model(torch.ones(4, 8, device=device)).sum().backward()
        time.sleep(0.04)

    verdict = trace_function(
        lambda: [optimizer.step(compute_loss) for _ in range(3)], steps=2, warm_up=1
    ).verdict
    assert verdict.name == "other-bound" and verdict.line.endswith("time.sleep(0.04)")


def test_steps_on_other_threads_are_ignored():
    with wc.trace.profile() as profile:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(train_model, 20).result()
        train_model(8)
    assert (
        list_step_numbers(profile.trace) == [3, 4, 5, 6, 7] and count_calls(profile.trace, "aten::addmm") == 5
    )


def test_interrupt_is_deferred_while_profiler_stops(monkeypatch):
    disable = torch.autograd.profiler._disable_profiler

    def disable_then_interrupt():
        results = disable()
        signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(torch.autograd.profiler, "_disable_profiler", disable_then_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), wc.trace.profile() as profile:
        train_model(20)
    signal.signal(signal.SIGINT, previous_handler)
    assert not torch.autograd.profiler._is_profiler_enabled and count_calls(profile.trace, "aten::addmm") == 5


def test_invalid_use_raises_descriptive_errors():
    with pytest.raises(ValueError, match="steps must be an int of at least 1, got 0"):
        wc.trace.profile(steps=0)
    with wc.trace.profile() as profile:
        with pytest.raises(ValueError, match="Another profiler"), wc.trace.profile():
            pass
        with pytest.raises(RuntimeError, match="starts a profiler"), torch.profiler.profile():
            pass
        with pytest.raises(RuntimeError, match="no trace yet"):
            profile.trace  # noqa: B018
    assert "Trace on" in str(profile.trace)
