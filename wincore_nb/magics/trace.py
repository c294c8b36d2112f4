"""The `%%trace` and `%trace` magics."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand, output_can_be_silenced
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import DisplayHandle

import wincore_nb as wc
from wincore_nb.magics.arguments import convert_usage_errors, parse_arguments, parse_count
from wincore_nb.magics.cell import compile_cell, transform_cell_source
from wincore_nb.magics.watch import validate_variable_name
from wincore_nb.views import frontend

# The options that each invocation accepts in addition to --as.
_ALLOWED_OPTIONS = {
    "%trace": ("file", "run", "export"),
    "%%trace": ("steps", "warm_up", "export"),
    "%%trace --sync": ("sync",),
    "%%trace --blocking": ("blocking",),
}


@magics_class
class TraceMagics(Magics):
    """Records, loads and exports traces, and stores the most recent one."""

    shell: Any
    _last_trace: Any = None

    @magic_arguments()
    @argument("file", nargs="?", help="as a line magic: a .json or .json.gz trace, or a directory of them")
    @argument(
        "--steps", type=parse_count, metavar="N", help="optimizer steps to record; 5, or more with workers"
    )
    @argument(
        "--warm-up", type=int, metavar="N", help="steps to skip before recording; 3, or more with workers"
    )
    @argument("--sync", action="store_const", const=True, help="count GPU synchronizations by line")
    @argument(
        "--blocking",
        action="store_const",
        const=True,
        help="run the cell in a subprocess with CUDA_LAUNCH_BLOCKING=1 to locate a CUDA error",
    )
    @argument("--export", metavar="FILE", help="write the trace to one file for Perfetto")
    @argument("--run", nargs="?", const="", help="as a line magic: export this watched run, or the last")
    @argument("--as", dest="variable", metavar="VARIABLE", help="assign the result to this variable")
    @no_var_expand
    @output_can_be_silenced
    @line_cell_magic
    def trace(self, line: str, cell: str | None = None) -> Any:
        """Profile a few steady-state steps of this cell at kernel level; %trace FILE opens a trace.

        The rest of the loop runs unprofiled. %trace with no argument returns the last trace.

        Examples::

            %%trace --export step.json.gz
            for x, y in loader:
                F.cross_entropy(model(x.cuda()), y.cuda()).backward()
                optimizer.step(); optimizer.zero_grad()

            %trace logs/rank0.pt.trace.json
            %trace --run baseline --export baseline.json
        """
        __tracebackhide__ = True
        options = parse_arguments(self.trace, line)
        validate_variable_name(options.variable)
        mode = " --sync" if options.sync else " --blocking" if options.blocking else ""
        invocation = "%trace" if cell is None else f"%%trace{mode}"
        for name, value in vars(options).items():
            if value is not None and name not in (*_ALLOWED_OPTIONS[invocation], "variable"):
                option = "FILE" if name == "file" else "--" + name.replace("_", "-")
                raise UsageError(f"{invocation} does not accept {option}. See %trace?")
        if cell is None:
            return self._run_line_magic(options)
        if options.blocking:
            with convert_usage_errors(wc.multigpu.SerializationError):
                blocking_report = wc.trace.run_blocking(
                    transform_cell_source(self.shell, cell), self.shell.user_ns
                )
            return self._bind_result(options, blocking_report)
        run_cell = compile_cell(self.shell, cell)
        with ExitStack() as stack:
            if options.sync:
                report = self._bind_result(options, wc.trace.find_syncs())
                stack.callback(wc.show, report)
                stack.enter_context(report)
            else:
                with convert_usage_errors():
                    on_ready = partial(self._on_trace_ready, options, DisplayHandle())
                    profile = wc.trace.profile(options.steps, options.warm_up, on_ready)
                    stack.enter_context(profile)
            return run_cell()

    def _bind_result(self, options: argparse.Namespace, result: Any) -> Any:
        """Assign `result` to the variable that --as names, if any, and return it."""
        if options.variable:
            self.shell.user_ns[options.variable] = result
        return result

    def _on_trace_ready(
        self, options: argparse.Namespace, display_handle: Any, trace: wc.trace.Trace
    ) -> None:
        """Display and export a new trace, or update the output of one that was revised."""
        is_revision = trace is self._last_trace
        self._last_trace = self._bind_result(options, trace)
        if not frontend.get_kernel():
            wc.show(trace)
        elif is_revision:
            display_handle.update(trace)
        else:
            display_handle.display(trace)
        try:
            if options.export:
                print(f"Wrote {trace.export(options.export)}")
        except (OSError, ValueError) as error:  # the loop may still be running
            print(f"{error} Try again with %trace --export FILE.", file=sys.stderr)

    def _run_line_magic(self, options: argparse.Namespace) -> Any:
        """Return or export the trace or run that `options` names, by default the last trace."""
        source: Any
        with convert_usage_errors():
            if options.run is not None:
                if options.file or not options.export:
                    raise UsageError(
                        "--run requires --export and no trace file: %trace --run [RUN] --export FILE."
                    )
                source = wc.load_run(options.run) if options.run else wc.last_run()
                if source is None:
                    raise UsageError("Nothing has been watched yet. Name a saved run; %runs lists them.")
            else:
                source = self._last_trace = wc.trace.load(options.file) if options.file else self._last_trace
                if source is None:
                    raise UsageError(
                        "Nothing has been traced yet. Start a cell with %%trace, or pass a file."
                    )
            self._bind_result(options, source)
            if not options.export:
                return source
            print(f"Wrote {wc.trace.export(source, options.export)}. Open it at ui.perfetto.dev.")
        return None
