"""Times opening a run of 10 million steps in a new process, without its cache and with it."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.training import create_step_rows
from wincore_nb.diagnostics.recording.run_writer import RunWriter
from wincore_nb.record.schema import PHASE_COLUMNS

BLOCK_STEPS, SAMPLING_INTERVAL = 1000, 50
OPEN_RUN = """import sys, time
from wincore_nb import load_run
started_s, started_cpu_s = time.perf_counter(), time.process_time()
load_run(sys.argv[1])
print(time.perf_counter() - started_s, time.process_time() - started_cpu_s)
"""


def append_generated_steps(writer, step_count):
    """Record steps of 1 ms as a watch would: a loss and a duration for each, and a few sampled in detail."""
    generator, time_s = np.random.default_rng(0), 0.0
    zeros = dict.fromkeys(("loader_start_s", "validation_s", "checkpoint_s", "compiled"), 0)
    for first in range(0, step_count, BLOCK_STEPS):
        step_s = np.round(0.001 + generator.exponential(5e-5, BLOCK_STEPS), 9)
        loss = (0.3 + 2 / (1 + first / 5000)) * generator.lognormal(0, 0.15, BLOCK_STEPS)
        times = time_s + step_s.cumsum()
        columns = {"time": times, "step_s": step_s, "loss": loss.astype(np.float32), "lr": 0.01, **zeros}
        rows, time_s = create_step_rows(first, BLOCK_STEPS, samples=64, **columns), times[-1]
        for column, scale in {"grad_norm": 1, **dict.fromkeys(PHASE_COLUMNS, 1.5e-4)}.items():
            samples = rows[column][::SAMPLING_INTERVAL]
            samples[:] = scale * generator.lognormal(0, 0.1, len(samples))
        with writer.lock:
            writer.add_entry(rows)
            writer.file_writer.flush()


def print_open_times(label, file, repeat_count, keeps_cache):
    times = []
    for _ in range(repeat_count):
        if not keeps_cache:
            file.with_suffix(".cache.npz").unlink(missing_ok=True)
        process = subprocess.run([sys.executable, "-c", OPEN_RUN, file], capture_output=True, check=True)
        times.append([float(word) for word in process.stdout.split()])
    wall_s, cpu_s = zip(*times, strict=True)
    print(
        f"{label} (target 2 s): {statistics.median(wall_s):.2f} s ({min(wall_s):.2f} to {max(wall_s):.2f}), "
        f"{statistics.median(cpu_s):.2f} s of CPU"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a .wcr file to copy and open, instead of a generated one")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.file:
            file = Path(shutil.copy(options.file, directory))
        else:
            os.environ["WINCORE_RUNS"] = directory
            append_generated_steps(writer := RunWriter("long"), 10**7)
            writer.close("finished")
            file = writer.file_writer.path
        print(f"{file.stat().st_size / 1e6:.0f} MB")
        print_open_times("without a cache", file, options.repeats, keeps_cache=False)
        print_open_times("with the cache", file, options.repeats, keeps_cache=True)


if __name__ == "__main__":
    main()
