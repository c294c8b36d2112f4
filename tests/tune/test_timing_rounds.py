"""Speed-ups and decisions do not depend on disturbed timings or on the search's own processes."""

import math
import random
import subprocess
import sys
from collections import Counter
from contextlib import closing

import psutil
import pytest

from tests.tune.loops import CONVOLUTIONS, build_namespace, run_search
from tests.tune.test_compilation import create_loop
from tests.tune.test_search import PLAIN
from wincore_nb import hardware
from wincore_nb._utils.polling import wait_until
from wincore_nb.benchmarking.timer import Timing
from wincore_nb.tune import candidates
from wincore_nb.tune.background_compiler import BackgroundCompiler
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.final_timer import FinalTimer
from wincore_nb.tune.recipe import Recipe, RecipeChange
from wincore_nb.tune.recipe_runner import RecipeRunner
from wincore_nb.tune.timing_blocks import BlockTimer


def search_with_timings(monkeypatch, factors, load_s=0.0, get_slowdown=lambda index: 1.0):
    """Search with a step of 1 s that each kind multiplies by its factor. "resident" removes `load_s`."""
    for kind in factors:
        change = RecipeChange(kind, kind, f"'{kind}'")
        monkeypatch.setitem(candidates.CANDIDATE_GENERATORS, kind, (kind, lambda *_, change=change: [change]))
    counts = Counter()

    def get_fake_timing(runner, recipe, with_loading):
        step_s = math.prod(factors[change.kind] for change in recipe.changes)
        step_s += load_s * (with_loading and "resident" not in recipe)
        counts["timings"] += 1
        return Timing.from_samples([step_s * get_slowdown(counts["timings"] - 1)] * 3)

    monkeypatch.setattr(RecipeRunner, "time_recipe", get_fake_timing)
    return run_search(build_namespace(PLAIN), only=list(factors))


def test_kept_rows_multiply_to_the_headline(monkeypatch):
    report = search_with_timings(monkeypatch, {"amp": 0.25, "fused": 0.5, "resident": 1.0}, load_s=0.3)
    ratios = [trial.speedup.ratio for trial in report.trials]
    assert len(ratios) == 3 and math.prod(ratios) == pytest.approx(report.speedup.ratio)
    assert report.speedup.ratio == pytest.approx(1.3 / 0.125)
    assert report["amp"].speedup.ratio == pytest.approx(1.3 / 0.55)
    assert report["amp"].reason == "4.00× without data loading"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("factors", [{"amp": 0.5}, {"amp": 0.5, "fused": 0.6, "resident": 1.0}])
def test_kept_rows_multiply_to_the_headline_despite_noise(monkeypatch, factors, seed):
    rng = random.Random(seed)
    report = search_with_timings(monkeypatch, factors, 0.3, lambda _: rng.uniform(1, 1.15))
    assert math.prod(trial.speedup.ratio for trial in report.trials) == pytest.approx(report.speedup.ratio)


def test_rows_multiply_to_the_headline_if_the_baseline_slows_down_later(monkeypatch):
    original = FinalTimer.time_recipe
    slowdowns = [1.0]

    def time_with_slower_baseline(timer, recipe):
        slowdowns[:] = [1.0, 1.5]  # each round times the recipe, and then the baseline
        original(timer, recipe)

    def get_slowdown(index):
        slowdowns.append(slowdowns.pop(0))
        return slowdowns[-1]

    monkeypatch.setattr(FinalTimer, "time_recipe", time_with_slower_baseline)
    report = search_with_timings(monkeypatch, {"amp": 0.5, "fused": 0.5}, 0, get_slowdown)
    assert report.speedup.ratio == pytest.approx(6) and report["amp"].speedup.ratio == pytest.approx(3)


@pytest.mark.slow
def test_one_disturbed_timing_changes_no_figure_and_no_decision(monkeypatch):
    factors = {"amp": 0.5, "channels_last": 1.0, "fused": 0.9, "resident": 1.0}
    for disturbed in range(20):
        report = search_with_timings(monkeypatch, factors, 0.2, lambda i, at=disturbed: 1 + 19 * (i == at))
        assert report.code.replace("'", "").split() == ["fused", "amp", "resident"], disturbed
        assert report.speedup.ratio == pytest.approx(1.2 / 0.45), disturbed
        assert report.verdict == "compute-bound", disturbed
        ratios = [trial.speedup.ratio for trial in report.trials]
        assert math.prod(ratios) == pytest.approx(report.speedup.ratio), disturbed


def test_further_rounds_find_a_gain_on_a_noisy_machine(monkeypatch):
    rng = random.Random(0)
    report = search_with_timings(monkeypatch, {"fused": 0.75}, 0, lambda _: rng.choice([1, 1, 1.1, 1.6]))
    assert report["fused"].outcome == "kept" and report.speedup.ratio == pytest.approx(1 / 0.75, rel=0.1)


def test_undecided_change_is_not_reported_as_nothing_to_gain(monkeypatch):
    report = search_with_timings(monkeypatch, {"fused": 0.9}, 0, lambda index: (1, 4, 2)[index % 3])
    assert not report.code and "too noisy to decide on fused" in str(report)
    assert "Nothing to gain" not in str(report)


@pytest.mark.slow
def test_compiler_is_suspended_during_a_timing_only(monkeypatch):
    loop, deadline = create_loop(build_namespace(CONVOLUTIONS)), SearchDeadline(600)
    was_suspended = []

    def record_status(timer, step):
        was_suspended.append(wait_until(lambda: process.status() == psutil.STATUS_STOPPED, 60))

    monkeypatch.setattr(BlockTimer, "time_step", record_status)
    with loop.isolate_side_effects():
        loop.inspect_behavior(deadline)
        with closing(BackgroundCompiler(runner := RecipeRunner(loop, deadline, formatter=None))) as compiler:
            compiler.start_compiling(Recipe((RecipeChange("compile", "", "import time; time.sleep(600)"),)))
            process = psutil.Process(compiler._launcher.processes[0].pid)
            runner.time_recipe(Recipe(), with_loading=False)
            assert was_suspended == [True]
            assert wait_until(lambda: process.status() != psutil.STATUS_STOPPED, 60)


KILLED_PARENT = """
import os, time
from wincore_nb import hardware
from wincore_nb._subprocess.launcher import SubprocessLauncher
from wincore_nb._subprocess.watchdog import start_watchdog

with SubprocessLauncher(5, new_process_group=True) as launcher:
    child = launcher.start_process("import time; time.sleep(600)", os.environ)
    start_watchdog(launcher, child.pid)
    with hardware.suspend_process_tree(child.pid):
        print(child.pid, flush=True)
        time.sleep(600)
"""


@pytest.mark.slow
def test_suspended_subprocess_does_not_outlive_a_killed_kernel():
    with subprocess.Popen([sys.executable, "-c", KILLED_PARENT], stdout=subprocess.PIPE) as parent:
        child = hardware.get_process_identity(int(parent.stdout.readline()))
        parent.kill()
    assert wait_until(lambda: not hardware.is_process_running(child), 60)
