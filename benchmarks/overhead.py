"""Step time added by watching, in short rounds interleaved with the unwatched loop and with TraceML.

    python -m benchmarks.overhead cpu_mlp
    python -m benchmarks.overhead gpu_mlp resnet18 resnet18_scaler resnet50 gpt2 --seconds 8 --startups 2

A host's speed drifts by more than a watch costs, so the hooks of one watch are removed for every other round
of a few steps, and its background threads run only on watched time. The result is the total added time, with
a 95% bootstrap interval. The first second and the first 129 steps, which include the one-time checks, are
reported separately. The first second is also measured on new watches.

TraceML's patches cannot be removed, so it runs in a separate process that alternates with this one.
"""

import argparse
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from math import ceil

import numpy as np
import torch

import wincore_nb as wc
from benchmarks.watch_switch import WatchedClock, WatchSwitch, list_package_calls
from benchmarks.workloads import WORKLOADS
from wincore_nb.diagnostics.recording import watch_session
from wincore_nb.views.dashboard import LIVE_POINTS, build_dashboard

TARGETS = {"cpu_mlp": "20 us", "gpu_mlp": "3%", "resnet18": "1.5%", "resnet50": "0.5%", "gpt2": "0.5%"}
TARGETS |= {f"resnet18_{loop}": "2%" for loop in ("scaler", "accumulation", "two_optimizers")}
STARTUP_S = 1.0
INITIAL_STEPS = 129  # the one-time checks inspect these, however long they take
MIN_ROUND_STEPS = 4
PEER_ROUND_S = 0.1


def read_clocks():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.thread_time()])


def measure_step_time(step, count, untimed=None):
    """Return the wall time and the training thread's CPU time per step, after `untimed` warm-up steps."""
    for _ in range(count // 4 if untimed is None else untimed):
        step()
    started = read_clocks()
    for _ in range(count):
        step()
    return (read_clocks() - started) / count


@contextmanager
def watch_with_dashboard(**options):
    """Watch while building and serializing a dashboard frame at every tick, as a notebook does."""
    watch = wc.watch(quiet=True, **options)
    with watch as run:
        watch.session.add_tick_callback(lambda: build_dashboard(run, LIVE_POINTS).encode_frame())
        yield run
    assert not run.notes, run.notes


def run_traceml_worker(pipe, port, directory):
    os.chdir(directory)  # it writes logs into the working directory
    import traceml_ai

    torch.set_num_threads(1)
    traceml_ai.init(mode="auto", aggregator_port=port, on_missing_aggregator="raise", connect_timeout_sec=60)
    built = None
    for name, count in iter(pipe.recv, None):
        if built != name:
            built, (model, step) = name, WORKLOADS[name]()

        def run_traced_step(model=model, step=step):
            with traceml_ai.trace_step(model):
                step()

        pipe.send(measure_step_time(run_traced_step, count))


@contextmanager
def start_traceml(directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "import sys; from traceml_ai.launcher.cli import main; sys.exit(main())"
    options = ["serve", "--mode", "summary", "--logs-dir", directory, "--aggregator-port", str(port)]
    server = subprocess.Popen(
        [sys.executable, "-c", launch, *options], stdout=subprocess.DEVNULL, cwd=directory
    )
    parent_pipe, child_pipe = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(
        target=run_traceml_worker, args=(child_pipe, port, directory)
    )
    worker.start()
    child_pipe.close()
    try:
        yield lambda name, count: parent_pipe.send((name, count)) or parent_pipe.recv()
    finally:
        worker.kill()
        server.kill()


def measure_startup(step, step_s):
    """Return the added times per step in the first second of a watch, and the overhead that it shows."""
    count = max(MIN_ROUND_STEPS, round(STARTUP_S / step_s))
    before = measure_step_time(step, count // 4, 0)
    with watch_with_dashboard() as run:
        watched = measure_step_time(step, count, 0)
    return watched - (before + measure_step_time(step, count // 4, 1)) / 2, run.status().overhead


def measure_watched_round(step, count, clock, is_unfinished=lambda: False):
    """Return the times per step of a round, and its step count. It lasts until every tick has finished."""
    read_clocks()  # waits for the GPU, which is not watched time
    clock.start()
    started, step_count = read_clocks(), 0
    while step_count < count or clock.busy_threads or is_unfinished():
        step()
        step_count += 1
    clock.stop()
    return (read_clocks() - started) / step_count, step_count


def measure_rounds(step, count, round_count, startup_count, switch=None, **options):
    """Return the baseline step time, the added times per step of each round, and the recorded overhead."""
    clock, switch, baselines, watched, timed_steps = WatchedClock(), switch or WatchSwitch(), [], [], []
    with clock.patch_threads(), switch.record_patches(), watch_with_dashboard(**options) as run:
        probes = watch_session._open_sessions[-1]._probe_manager.threads[0]

        def is_next_step_inspected():  # its listeners would slow down the unwatched round
            return probes.hooks.inspection.is_step_inspected

        startup_times, step_index = measure_watched_round(step, startup_count, clock, is_next_step_inspected)
        startup_count = step_index
        with switch.remove_hooks(probes):
            gc.collect()  # the imports leave a full collection due, which would fall into a random round
            assert not (names := list_package_calls(step)), f"An unwatched step called {names}."
            baselines.append(measure_step_time(step, count, 1))
        for _ in range(round_count):
            step()  # not timed, as in the unwatched round: switching the hooks invalidates Python's caches
            step_times, step_count = measure_watched_round(step, count, clock, is_next_step_inspected)
            watched.append([*step_times, step_count])
            step_index += 1 + step_count
            timed_steps += range(step_index - step_count, step_index)
            with switch.remove_hooks(probes):
                baselines.append(measure_step_time(step, count, 1))
    baselines, (step_times, step_counts) = np.array(baselines), np.hsplit(np.array(watched), [2])
    added = (step_times - (baselines[:-1] + baselines[1:]) / 2) * step_counts / step_counts.mean()
    startup_s = (startup_times[0] - np.median(baselines[:20, 0])) * startup_count
    print(f"  first {startup_count} steps: {startup_s * 1e3:+.0f} ms in total")
    rows = run.to_frame().query("step in @timed_steps")
    return baselines[:, 0].mean(), added, rows.overhead_s.sum() / (rows.step_s - rows.overhead_s).sum()


def measure_peer(name, step, step_s, duration_s, peer):
    """Return the times per step that TraceML added in each round."""
    count = max(MIN_ROUND_STEPS, round(PEER_ROUND_S / step_s))
    peer(name, count)  # waits until it has started
    round_count = max(3, round(duration_s / (count * step_s)))
    return [peer(name, count) - measure_step_time(step, count) for _ in range(round_count)]


def print_added_time(label, values, baseline_s, shown_overhead=None):
    """Print the mean of `values`, which holds each round's added wall time and training thread time."""
    samples = np.random.default_rng(0).choice(np.array(values), (2000, len(values))).mean(axis=1)
    wall_s, thread_s = np.mean(values, axis=0)
    low, high = np.percentile(samples[:, 0], [2.5, 97.5]) / baseline_s
    line = f"  {label:14}{wall_s / baseline_s:+7.2%} ({low:+.2%} to {high:+.2%}), {wall_s * 1e6:+.0f} us"
    if not torch.cuda.is_initialized():  # a wait for the GPU spins, and counts as thread time
        low, high = np.percentile(samples[:, 1], [2.5, 97.5]) * 1e6
        line += f", training thread {thread_s * 1e6:+.0f} us ({low:+.0f} to {high:+.0f})"
    print(line + ("" if shown_overhead is None else f", recorded as {shown_overhead:.2%}"), flush=True)


def measure_workload(name, options, peer):
    _, step = WORKLOADS[name]()
    measure_step_time(step, 4)
    with watch_with_dashboard() as run:  # imports modules, loads kernels and compiles templates
        measure_step_time(step, 3, 0)
        build_dashboard(run, LIVE_POINTS)
    step_s = measure_step_time(step, MIN_ROUND_STEPS, 1)[0]
    for _ in range(3):
        step_s = min(step_s, measure_step_time(step, ceil(0.05 / step_s), 0)[0])
    count = max(2, round(options.round_seconds / step_s))
    round_count = max(3, round(options.seconds / (count * step_s)))
    startup_count = max(INITIAL_STEPS, round(STARTUP_S / step_s))
    target = f", target {TARGETS[name]}" if name in TARGETS else ""
    print(f"{name}: {round_count} rounds of {count} steps{target}")
    baseline_s, added, shown_overhead = measure_rounds(step, count, round_count, startup_count)
    print(f"  {'bare':14}{baseline_s * 1e3:7.2f} ms")
    print_added_time("wincore_nb", added, baseline_s, shown_overhead)
    if startups := [measure_startup(step, step_s) for _ in range(options.startups)]:
        values, shown_overheads = zip(*startups, strict=True)
        print_added_time("first second", values, baseline_s, np.mean(shown_overheads))
    if peer:
        print_added_time("TraceML", measure_peer(name, step, step_s, options.seconds / 4, peer), baseline_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=20.0, help="watched time of each workload")
    parser.add_argument("--round-seconds", type=float, default=0.02)
    parser.add_argument("--startups", type=int, default=8, help="number of first seconds to measure")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # migration between cores adds more noise than a watch costs
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-4:])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, ExitStack() as stack:
        os.environ["WINCORE_RUNS"] = directory
        peer = (
            stack.enter_context(start_traceml(directory))
            if find_spec("traceml_ai") and not options.no_peer
            else None
        )
        for name in options.workloads:
            measure_workload(name, options, peer)


if __name__ == "__main__":
    main()
