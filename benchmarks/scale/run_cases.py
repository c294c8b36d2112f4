"""The cases that list, open, import, compare and report saved runs."""

import json
import os
import shutil
import time

import numpy as np
import pandas as pd
import torch

import wincore_nb as wc
from benchmarks.scale.timing import print_timings
from tests.training import create_step_rows
from wincore_nb.diagnostics.recording.run_writer import RunWriter
from wincore_nb.record import run_directory


def record_run(name, steps, close=True):
    generator, writer = np.random.default_rng(0), RunWriter(name)
    for first in range(0, steps, 1000):
        loss, norm = 1 + generator.random((2, 1000), np.float32)
        writer.add_entry(create_step_rows(first, 1000, loss=loss, grad_norm=norm, lr=1e-3))
        writer.file_writer.flush()
        time.sleep(0.001)
    writer.close("finished") if close else writer.file_writer.close()
    return writer.file_writer.path.parent


def time_runs():
    first = record_run("first", 1000)
    for count in (10, 1000):
        for number in range(len(run_directory.list_run_files()), count):
            shutil.copytree(first, first.with_name(f"copy-{number}"), copy_function=shutil.copy)
        os.utime(record_run(f"oldest-{count}", 1000) / "rank0.wcr", (0, 0))
        size, name = f", {count:,} runs", f"oldest-{count}"
        print_timings("listing all" + size, "%runs --all", "wc.list_runs()", "runs")
        print_timings(
            "opening the oldest by name" + size, f"%runs {name}", f"wc.load_run({name!r})", f"report {name}"
        )


def time_long():
    for steps in (10**4, 10**7):
        shutil.rmtree(run_directory.get_runs_directory(), ignore_errors=True)
        record_run("long", steps, close=False)
        size = f", {steps:,} steps"
        print_timings("listing an unfinished run" + size, "%runs", "wc.list_runs()", "runs")
        print_timings("opening" + size, "run = %runs long", None, "report long", is_required=True)
        print_timings("its bottleneck" + size, "%bottleneck run", "run.bottleneck_report()")
        print_timings("its DataFrame" + size, call="len(run.to_frame())")
        print_timings("comparing" + size, "%compare run run", "wc.compare(run, run)")


def record_configured_run(number):
    """Record 10 steps with 30 hyperparameters, of which 10 vary, and 5 metrics."""
    generator, model = np.random.default_rng(number), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 10 ** generator.uniform(-4, -2))
    config = {f"option_{index}": generator.random() if index < 10 else "fixed" for index in range(30)}
    with wc.watch(name=f"search-{number}", config=config, quiet=True) as run:
        for _ in range(10):
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log({name: generator.random() for name in ("val_loss", "val_acc", "val_f1", "auc", "bleu")})


def time_comparisons():
    for first, count in ((0, 30), (30, 300)):
        for number in range(first, count):
            record_configured_run(number)
        size = f", {count} configured runs"
        print_timings(
            "filtering and sorting" + size,
            "%runs --all --where option_1<0.9 --sort val_acc",
            "wc.list_runs(where='option_1<0.9', sort='val_acc')",
            "runs --where option_1<0.9 --sort val_acc",
        )
        print_timings("comparing" + size, "%compare search-*", "wc.compare('search-*')", "compare search-*")
        report_code = "wc.report(wc.compare('search-*'), 'report.html')"
        print_timings("reporting" + size, None, report_code, "compare search-* -o report.html")


def time_slowdown():
    for steps in (10**4, 10**5, 10**6):
        record_run(baseline := f"baseline-{steps}", steps)
        record_run(candidate := f"candidate-{steps}", steps)
        size = f", {steps:,} steps"
        print_timings(
            "slowdown of a run" + size,
            f"%compare {baseline} {candidate}",
            f"wc.compare({baseline!r}, {candidate!r})",
            f"compare {baseline} {candidate} --max-slowdown 5%",
        )
        print_timings("reporting" + size, None, f"wc.report(wc.load_run({baseline!r}))", f"report {baseline}")


def create_log_frame(row_count, metric_count):
    generator, step = np.random.default_rng(0), np.arange(row_count)
    names = ["loss", "val_loss", *(f"metric_{index}" for index in range(metric_count))]
    columns = {name: 1 / (1 + step / 100) + 0.05 * generator.random(row_count) for name in names}
    return pd.DataFrame({"step": step, **columns})


def write_wide_log(factor):
    create_log_frame(1000, 50 * factor).to_csv(path := "wide.csv", index=False)
    return f"a CSV of {50 * factor} metrics", path


def write_json_lines(factor):
    with open(path := "log.jsonl", "w") as file:
        file.writelines(
            json.dumps(row) + "\n" for row in create_log_frame(20_000 * factor, 4).to_dict("records")
        )
    return f"{20_000 * factor:,} JSON lines", path


def write_wandb_export(factor):
    losses = create_log_frame(1000, 20 * factor).iloc[:, 3:]
    losses.columns = [f"sweep-{index} - train/loss" for index in range(losses.shape[1])]
    losses.to_csv(path := "wandb_export.csv", index_label="Step")
    return f"a W&B export of {20 * factor} runs", path


def time_imports():
    for write_log in (write_wide_log, write_json_lines, write_wandb_export):
        for factor in (1, 10):
            label, path = write_log(factor)
            print_timings(
                f"importing {label}", f"%runs {path}", f"wc.load_run({path!r})", f"report {path} -o log.html"
            )
