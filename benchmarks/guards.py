"""Step time added by `--guard` and related tools, in short rounds interleaved with the baseline loop.

python -m benchmarks.guards resnet18 gpt2 resnet50
python -m benchmarks.guards resnet18 gpt2 --tools guard --seconds 3
"""

import argparse
import os
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from math import ceil
from sys import monitoring

import numpy as np
import torch

from benchmarks.overhead import (
    INITIAL_STEPS,
    measure_rounds,
    measure_step_time,
    print_added_time,
)
from benchmarks.watch_switch import WatchSwitch
from benchmarks.workloads import WORKLOADS
from wincore_nb._torch import code_monitor
from wincore_nb.diagnostics import attach_nan_guards
from wincore_nb.diagnostics.nan_guards.loop_listeners import suspend_observer

TARGETS = {"resnet18": "10%", "gpt2": "3%"}
WATCH_OPTIONS = {"guard": {"guard": True}, "skip": {"on_nan": "skip"}, "watch": {}}
TOOLS = (*WATCH_OPTIONS, "attach", "anomaly")
ROUND_S = 0.03
MIN_ROUND_STEPS = 8  # each round starts on an idle GPU, which hides some of the cost of one wait
ATTACH_STEPS = 5  # not timed, because a new guard tests which random number generators the model uses


class GuardSwitch(WatchSwitch):
    """Also removes the guard's function mode and the `sys.monitoring` callbacks."""

    @contextmanager
    def remove_hooks(self, probes):
        tool_id = code_monitor._monitor._tool_id
        with suspend_observer(), super().remove_hooks(probes):
            callbacks = {
                event: monitoring.register_callback(tool_id, event, None) for event in code_monitor._CALLBACKS
            }
            yield
            for event, callback in callbacks.items():
                monitoring.register_callback(tool_id, event, callback)


def measure_context(create_context, step, step_count, round_count):
    """Return the baseline step time, and the times per step that the context added in each round."""
    baselines, measured = [measure_step_time(step, step_count, 1)], []
    for _ in range(round_count):
        with create_context():
            measured.append(measure_step_time(step, step_count, ATTACH_STEPS))
        baselines.append(measure_step_time(step, step_count, 1))
    return np.mean(baselines, axis=0)[0], measured - (np.array(baselines[:-1]) + baselines[1:]) / 2


def measure_workload(name, tools, duration_s):
    model, step = WORKLOADS[name]()
    step_s = measure_step_time(step, MIN_ROUND_STEPS, 4)[0]
    step_count = max(MIN_ROUND_STEPS, ceil(ROUND_S / step_s))
    round_count = max(3, round(duration_s / (step_count * step_s)))
    target = f", target {TARGETS[name]} for guard" if name in TARGETS else ""
    print(f"{name}: {round_count} rounds of {step_count} steps{target}")
    for tool in tools:
        if tool in WATCH_OPTIONS:
            initial_count = max(INITIAL_STEPS, ceil(1 / step_s))
            baseline_s, added, shown_overhead = measure_rounds(
                step, step_count, round_count, initial_count, GuardSwitch(), **WATCH_OPTIONS[tool]
            )
        else:
            context = (
                torch.autograd.detect_anomaly if tool == "anomaly" else partial(attach_nan_guards, model)
            )
            (baseline_s, added), shown_overhead = (
                measure_context(context, step, step_count, round_count),
                None,
            )
        print_added_time(f"{tool:8}on {baseline_s * 1e3:.2f} ms: ", added, baseline_s, shown_overhead)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--seconds", type=float, default=10.0, help="measured time of each tool")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["WINCORE_RUNS"]:
        for name in options.workloads:
            measure_workload(name, options.tools, options.seconds)


if __name__ == "__main__":
    main()
