"""Times each feature through its magic, its Python call and its command, on usual and on large inputs.

The magic and the call include rendering the result. The command includes starting Python.
"""

import argparse
import contextlib
import tempfile

import torch

from benchmarks.scale import loop_cases, run_cases, tool_cases
from benchmarks.scale.timing import INTERFACES, OPTIONS, SHELL

CASE_GROUPS = {
    name.removeprefix("time_"): function
    for module in (loop_cases, run_cases, tool_cases)
    for name, function in vars(module).items()
    if name.startswith("time_")
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("groups", nargs="*", choices=CASE_GROUPS, help="the groups of cases; all by default")
    parser.add_argument(
        "--match", nargs="+", default=[""], metavar="TEXT", help="select rows by their labels"
    )
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, for a loaded machine")
    parser.add_argument("--profile", action="store_true", help="also print a profile of each magic and call")
    parser.parse_args(namespace=OPTIONS)
    torch.set_num_threads(1)
    SHELL.run_cell("%load_ext wincore_nb\nimport tempfile, wincore_nb as wc").raise_error()
    SHELL.display_formatter.active_types = ["text/plain", "text/html"]
    print(f"{'CPU seconds' if OPTIONS.cpu else 'seconds':56}", *(f"{name:>8}" for name in INTERFACES))
    for name in OPTIONS.groups or CASE_GROUPS:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            CASE_GROUPS[name]()


if __name__ == "__main__":
    main()
