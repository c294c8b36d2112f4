"""Runs `%%tune` on plain loops, and times its pasted code against the loop and an expert's recipe.

    python -m benchmarks.tune [mlp] [lstm] [vit] [unet] [lora] [cnn] [--budget 60] [--rounds 5]

The expert's recipe is bf16, a fused optimizer, pinned persistent workers and
`torch.compile(mode="reduce-overhead")`. Each variant has its own process, and whole epochs of the three are
timed in interleaved rounds. The caches start empty, and the expert's is separate. Other processes import and
compile in the background, but are suspended during every timing, including those of a search.

Targets: a geometric mean of 4× over the loops as written and of 1.5× over the expert's recipe, no loop slower
than that recipe, and pasted code within 10% of the reported speed-up. It needs Linux, a CUDA GPU,
torchvision, transformers and peft. A loop takes at most about 20 s more than the budget.
"""

import argparse
import json
import linecache
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from types import FunctionType

from benchmarks.tune_loops import IMPORTS, LOOPS, PlainLoop
from wincore_nb import hardware
from wincore_nb.benchmarking.timer import Speedup, Timing, time_consecutive_calls

EXPERT_RECIPE = """
model = torch.compile(model, mode="reduce-overhead")
for group in optimizer.param_groups:
    group["fused"] = True
loader = DataLoader(
    loader.dataset, loader.batch_size, shuffle=True, num_workers=4, pin_memory=True, persistent_workers=True
)
"""
MIN_PLAIN_SPEEDUP, MIN_EXPERT_SPEEDUP, MAX_RELATIVE_ERROR = 4.0, 1.5, 0.1
DEFAULT_ORDER = ("mlp", "lstm", "vit", "unet", "lora", "cnn")  # the later ones compile during the first two
MIN_SAMPLE_S = 0.6
RESULT_PREFIX = "result "


@contextmanager
def suspend_process_groups(group_ids):
    def send_signal(signal_number):
        for group_id in group_ids:
            with suppress(ProcessLookupError):
                os.killpg(group_id, signal_number)

    try:
        send_signal(signal.SIGSTOP)
        yield
    finally:
        send_signal(signal.SIGCONT)


class LoopWorker:
    """One variant of a loop, in a subprocess. Its public methods are the jobs."""

    def build_loop(self, loop, device, is_expert):
        multiprocessing.set_start_method("fork", force=True)  # no worker could import the loop's classes
        setup, forward, update = loop
        self.variables = vars(sys.modules["__main__"])  # as in a notebook
        self.variables["device"] = device
        exec(IMPORTS + setup, self.variables)
        if is_expert:
            forward = forward.replace(".to(device)", ".to(device, non_blocking=True)")
            forward = "with torch.autocast(device, torch.bfloat16):\n" + textwrap.indent(forward, "    ")
        source = "for batch in loader:\n" + textwrap.indent(f"{forward}\n{update}\n", "    ")
        linecache.cache["<ipython-input-1>"] = len(source), None, source.splitlines(True), "<ipython-input-1>"
        self.run_epoch = FunctionType(compile(source, "<ipython-input-1>", "exec"), self.variables)

    def tune_loop(self, search_options, other_group_ids):
        import wincore_nb as wc
        from wincore_nb.tune.timing_blocks import BlockTimer

        for name in ("time_step", "time_loop"):
            original = getattr(BlockTimer, name)
            setattr(BlockTimer, name, suspend_process_groups(other_group_ids)(original))
        report = wc.tune_training(self.run_epoch, **search_options, progress=False)
        print(report)
        print("Seconds:", ", ".join(f"{t.label} {t.seconds:.1f}" for t in report.trials if t.seconds))
        return report.code, report.speedup.ratio if report.code and report.speedup else 1.0

    def paste_code(self, code):
        """Run `code`, and an epoch that compiles, captures and loads."""
        exec(code, self.variables)
        self.run_epoch()

    def measure_step_s(self):
        """Time one epoch, or several short ones, of which the first may find the caches cold."""
        device, epochs_s = next(self.variables["model"].parameters()).device, []
        while sum(epochs_s) < MIN_SAMPLE_S:
            epochs_s.append(time_consecutive_calls(self.run_epoch, device, 1))
        return statistics.median(epochs_s) / len(self.variables["loader"])


def serve_jobs():
    worker = LoopWorker()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(RESULT_PREFIX + json.dumps(getattr(worker, name)(*arguments)))


class LoopProcess:
    """Sends jobs to a `LoopWorker`, which runs them in order."""

    def __init__(self, **environment):
        self._pending_count = 0
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "benchmarks.tune", "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
            process_group=0,
        )
        self.group_id = self._process.pid

    def send_job(self, name, *arguments):
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        self._pending_count += 1

    def wait_for_jobs(self):
        """Return the result of the last job."""
        result = None
        while self._pending_count:
            if not (line := self._process.stdout.readline()):
                raise ChildProcessError("A subprocess exited without a result.")
            if line.startswith(RESULT_PREFIX):
                result, self._pending_count = (
                    json.loads(line.removeprefix(RESULT_PREFIX)),
                    self._pending_count - 1,
                )
            else:
                print(line, end="", flush=True)
        return result

    def run_job(self, name, *arguments):
        self.send_job(name, *arguments)
        return self.wait_for_jobs()

    def close(self):
        if self._process.poll() is None:
            hardware.kill_process_tree(self._process.pid)
        self._process.wait()


class LoopComparison:
    """The three variants of one loop. Their processes import and build it in the background."""

    def __init__(self, name: str, loop: PlainLoop, directory: str, device: str):
        self._name, self._reported_speedup = name, 1.0
        cache, expert_cache = (os.path.join(directory, name, each) for each in ("tune", "expert"))
        self._plain, self._pasted, self._expert = self._processes = [
            LoopProcess(TORCHINDUCTOR_CACHE_DIR=cache),
            LoopProcess(TORCHINDUCTOR_CACHE_DIR=cache),
            # More compiler workers would take the cores from the search.
            LoopProcess(TORCHINDUCTOR_CACHE_DIR=expert_cache, TORCHINDUCTOR_COMPILE_THREADS="3"),
        ]
        for process in self._processes:
            process.send_job("build_loop", loop, device, process is self._expert)
        self._expert.send_job("paste_code", EXPERT_RECIPE)
        self.group_ids = [process.group_id for process in self._processes]

    def tune_loop(self, search_options, all_group_ids):
        """Run the search. The pasted code compiles after it."""
        other_ids = [each for each in all_group_ids if each != self._plain.group_id]
        code, self._reported_speedup = self._plain.run_job("tune_loop", search_options, other_ids)
        self._pasted.send_job("paste_code", code)

    @contextmanager
    def report_failure(self):
        """End the block if a process has exited, so that the other loops are still measured."""
        try:
            yield
        except (ChildProcessError, BrokenPipeError) as error:
            print(f"{self._name}: failed (MISS). {error}", flush=True)

    def compare_variants(self, round_count, all_group_ids):
        """Return the pasted code's speed-ups over the loop and the expert, and the report's error."""
        for process in self._processes:
            process.wait_for_jobs()
        with suspend_process_groups([each for each in all_group_ids if each not in self.group_ids]):
            rounds = [
                [each.run_job("measure_step_s") for each in self._processes] for _ in range(round_count)
            ]
        plain, pasted, expert = (Timing.from_samples(list(each)) for each in zip(*rounds, strict=True))
        over_plain, over_expert = (Speedup.from_timings([each], [pasted]) for each in (plain, expert))
        relative_error = over_plain.ratio / self._reported_speedup - 1
        print(
            f"{self._name}: {1e3 * plain.median_s:.2f} ms as written, {1e3 * expert.median_s:.2f} ms expert, "
            f"{1e3 * pasted.median_s:.2f} ms pasted: {format_speedup(over_plain)} and "
            f"{format_speedup(over_expert)}; reported {self._reported_speedup:.2f}×, "
            f"pasted {relative_error:+.1%} from that",
            flush=True,
        )
        return over_plain.ratio, over_expert.ratio, relative_error

    def close(self):
        for process in self._processes:
            process.close()


def format_speedup(speedup):
    return f"{speedup.ratio:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"


def compare_loops(loops: dict[str, PlainLoop], search_options: dict, round_count: int, device: str = "cuda"):
    """Yield the result of `compare_variants` for each loop.

    The pasted code of a loop compiles during the search of the next one, and is timed after that.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, ExitStack() as stack:
        comparisons = [
            stack.enter_context(closing(LoopComparison(name, loop, directory, device)))
            for name, loop in loops.items()
        ]
        group_ids = [each for comparison in comparisons for each in comparison.group_ids]
        for previous, current in pairwise([None, *comparisons, None]):
            if current:
                with current.report_failure():
                    current.tune_loop(search_options, group_ids)
            if previous:
                with previous.report_failure():
                    yield previous.compare_variants(round_count, group_ids)
                previous.close()
                group_ids = [each for each in group_ids if each not in previous.group_ids]


def print_summary(results):
    over_plain, over_expert, relative_errors = zip(*results, strict=True)
    plain_mean, expert_mean = map(statistics.geometric_mean, (over_plain, over_expert))
    worst_error = max(relative_errors, key=abs)
    rows = {
        f"Over the loop as written: {plain_mean:.2f}×": plain_mean >= MIN_PLAIN_SPEEDUP,
        f"Over the expert's recipe: {expert_mean:.2f}×, at least {min(over_expert):.2f}×": (
            expert_mean >= MIN_EXPERT_SPEEDUP and min(over_expert) >= 1
        ),
        f"Pasted against reported: {worst_error:+.1%} at worst": abs(worst_error) <= MAX_RELATIVE_ERROR,
    }
    print(f"\nGeometric means of {len(results)} loops")
    for text, meets_target in rows.items():
        print(text if meets_target else f"{text} (MISS)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", choices=list(LOOPS), help="all by default")
    parser.add_argument("--budget", type=float, default=60.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip", nargs="*", default=[], help="kinds of change to exclude")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve_jobs()
    loops = {name: LOOPS[name] for name in options.loops or DEFAULT_ORDER}
    search_options = {"budget_s": options.budget, "skip": options.skip}
    print_summary(list(compare_loops(loops, search_options, options.rounds)))


if __name__ == "__main__":
    main()
