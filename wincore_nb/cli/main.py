"""The argument parser and the subcommands of `wincore-nb`. Subcommands import what they need when they
run.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import wincore_nb as wc
from wincore_nb.cli import thresholds
from wincore_nb.cli.script import open_script, print_script_error
from wincore_nb.cli.tune_command import add_tune_command
from wincore_nb.cli.web_runtime_command import add_web_runtime_command
from wincore_nb.diagnostics.issue import SEVERITIES, SPEED_CODES
from wincore_nb.diagnostics.run_options import COMPARE_FLAGS, LIST_FLAGS, LOSS_HELP, get_keyword_arguments
from wincore_nb.diagnostics.watch_options import WATCH_FLAGS, get_watch_arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wincore-nb", description="PyTorch training diagnostics.")
    parser.add_argument("--version", action="version", version=wc.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_script_commands(commands)
    _add_saved_run_commands(commands)
    _add_machine_commands(commands)
    add_web_runtime_command(commands)
    return parser


def _add_script_commands(commands: Any) -> None:
    demo = commands.add_parser("demo", help="open the quick-start notebook in JupyterLab")
    demo.add_argument(
        "--headless", action="store_true", help="execute it without a browser and print the results"
    )
    demo.set_defaults(command=_run_demo)

    run = commands.add_parser("run", help="watch an unedited script and print the summary")
    for flag, settings in WATCH_FLAGS.values():
        run.add_argument(flag, **settings)
    run.add_argument(
        "--fail-on", choices=SEVERITIES, help="exit with 1 if the run has an issue of this severity or worse"
    )
    run.add_argument("script", help="the Python file; its file name is the run's default name")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="arguments for the script")
    run.set_defaults(command=_watch_script)

    add_tune_command(commands)

    check = commands.add_parser(
        "check", help="look for bugs in a script's training loop; exits with 1 if any"
    )
    check.add_argument(
        "--budget", type=float, default=10.0, metavar="SECONDS", help="approximate time; 10 by default"
    )
    check.add_argument("--ignore", **WATCH_FLAGS["ignore"][1])
    check.add_argument("script", help="the Python file")
    check.add_argument("arguments", nargs=argparse.REMAINDER, help="arguments for the script")
    check.set_defaults(command=_check_script)


def _add_saved_run_commands(commands: Any) -> None:
    report = commands.add_parser("report", help="write a saved run as one offline HTML file")
    report.add_argument("run", help="a run's name, ID or directory, or another tool's log")
    report.add_argument("--loss", help=LOSS_HELP)
    report.add_argument("-o", "--output", help="the HTML file (default: report.html in the run directory)")
    report.set_defaults(command=_write_report)

    compare = commands.add_parser("compare", help="compare runs or trials; the first is the baseline")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a run, a log, or a pattern such as 'lr-*'")
    for name, settings in COMPARE_FLAGS.items():
        compare.add_argument(f"--{name}", **settings)
    compare.add_argument(
        "--max-slowdown",
        type=thresholds.parse_percentage,
        metavar="PERCENT",
        help="exit with 1 if the step time has grown by more than this, such as 5%%, and by more than noise",
    )
    compare.add_argument("-o", "--output", help="also write the comparison to this HTML file")
    compare.set_defaults(command=_compare_runs)

    runs = commands.add_parser("runs", help="list the saved runs")
    runs.add_argument("pattern", nargs="?", help="a name pattern, such as 'lr-*'")
    for name, settings in LIST_FLAGS.items():
        runs.add_argument(f"--{name}", **settings)
    runs.set_defaults(command=_list_runs)

    trace = commands.add_parser("trace", help="summarise a torch.profiler trace")
    trace.add_argument("file", help="a .json or .json.gz file, or a directory with one per rank")
    trace.set_defaults(command=lambda options: wc.show(wc.trace.load(options.file)))


def _add_machine_commands(commands: Any) -> None:
    gpu = commands.add_parser("gpu", help="show the current state of every GPU, the CPU and RAM")
    gpu.set_defaults(command=lambda options: wc.show(wc.gpu_status()))

    spec = commands.add_parser("spec", help="show this machine's CPU, RAM, GPUs and versions")
    spec.set_defaults(command=lambda options: wc.show(wc.spec.get_system_spec()))

    doctor = commands.add_parser("doctor", help="check this environment; exits with 1 if a check fails")
    doctor.add_argument("--json", action="store_true", help="print the checks as JSON")
    doctor.add_argument("--full", action="store_true", help="also run a kernel on each GPU")
    doctor.set_defaults(command=_run_doctor)

    topology = commands.add_parser("topology", help="show the GPU interconnect topology")
    topology.add_argument("file", nargs="?", help="the saved output of `nvidia-smi topo -m`")
    topology.add_argument("--bench", action="store_true", help="check and time the collectives")
    topology.add_argument("-n", "--nprocs", type=int, help="with --bench: the number of ranks")
    topology.add_argument("--cpu", action="store_true", help="with --bench: run the ranks on the CPU")
    topology.set_defaults(command=_show_topology)

    bench = commands.add_parser(
        "gpubench", help="check and time the GPU; exits with 1 if a result is incorrect or a check fails"
    )
    bench.add_argument("--device", help="such as cuda:1, cpu or webgpu")
    bench.add_argument("--only", metavar="GROUP,GROUP", help="such as memory,gemm")
    bench.add_argument("--quick", action="store_true", help="check at the smallest sizes")
    bench.add_argument("--save", metavar="FILE", help="write the result as JSON")
    bench.set_defaults(command=_run_gpubench)


def _run_gpubench(options: argparse.Namespace) -> int:
    result = wc.bench.run(options.device, only=options.only, quick=options.quick)
    wc.show(result)
    if options.save:
        result.save(options.save)
    return int(result.verdict in ("wrong", "failed"))


def _run_doctor(options: argparse.Namespace) -> int:
    report = wc.doctor.check_environment(options.full)
    wc.show(report.to_json() if options.json else report)
    return 0 if report.ok else 1


def _show_topology(options: argparse.Namespace) -> None:
    if options.bench and options.file:
        raise ValueError("--bench measures this machine, so it takes no file.")
    if options.bench:
        return wc.show(wc.multigpu.benchmark_collectives(options.nprocs, cpu=options.cpu))
    wc.show(
        wc.multigpu.load_topology(options.file) if options.file else wc.multigpu.detect_topology_with_plan()
    )


def _run_demo(options: argparse.Namespace) -> int:
    from wincore_nb.cli import demo

    return demo.run_headless() if options.headless else demo.open_in_lab()


def _list_runs(options: argparse.Namespace) -> None:
    wc.show(wc.list_runs(pattern=options.pattern, **get_keyword_arguments(options, LIST_FLAGS)))


def _compare_runs(options: argparse.Namespace) -> int:
    comparison = wc.compare(*options.runs, **get_keyword_arguments(options, COMPARE_FLAGS))
    wc.show(comparison)
    if options.output:
        wc.show(wc.report(comparison, options.output))
    if options.max_slowdown is None:
        return 0
    return thresholds.check_slowdown(comparison.runs, options.max_slowdown)


def _write_report(options: argparse.Namespace) -> None:
    run = wc.load_run(options.run, options.loss)
    if options.output is None and run.state == "imported":
        raise ValueError("--output is required for another tool's log. Add, for example, -o run.html.")
    wc.show(wc.report(run, options.output))


def _watch_script(options: argparse.Namespace) -> int:
    """Run a script as `python SCRIPT` would, inside a watch. Return 1 if it raises or fails --fail-on."""
    from wincore_nb.diagnostics.recording.rank_info import get_rank_info

    script_path = os.path.abspath(options.script)
    options.name = options.name or os.path.basename(script_path)
    watch = wc.watch(**get_watch_arguments(options), quiet=get_rank_info().rank > 0)
    try:
        with open_script(options.script, options.arguments) as run_script, watch as run:
            run_script()
    except SystemExit as exit_request:
        if exit_request.code not in (None, 0):
            raise
    except Exception as error:
        if not print_script_error(error, script_path):
            raise
        return 1
    return thresholds.check_issues(run.status(), options.fail_on) if options.fail_on else 0


def _check_script(options: argparse.Namespace) -> int:
    """Return 1 if the script raises, or has a correctness issue above "info"."""
    script_path = os.path.abspath(options.script)
    try:
        with open_script(options.script, options.arguments) as run_script:
            report = wc.check_training(
                run_script, options.budget, ignore=options.ignore, quiet=not sys.stderr.isatty()
            )
    except Exception as error:
        if isinstance(error, wc.check.ExperimentError) or not print_script_error(error, script_path):
            raise
        return 1
    wc.show(report)
    return int(any(issue.severity != "info" and issue.code not in SPEED_CODES for issue in report.issues))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, or `sys.argv`. Return the exit status: 2 for invalid input."""
    options = _build_parser().parse_args(arguments)
    try:
        return int(options.command(options) or 0)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Redirect stdout, because Python flushes it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, ImportError) as error:
        print(f"wincore-nb: {error}".replace("loss=", "--loss "), file=sys.stderr)
        return 2
