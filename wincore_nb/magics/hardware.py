"""The `%gpu`, `%spec`, `%doctor`, `%vram` and `%topology` magics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    no_var_expand,
    output_can_be_silenced,
)
from IPython.core.magic_arguments import argument, magic_arguments

import wincore_nb as wc
from wincore_nb.magics.arguments import convert_usage_errors, parse_arguments, parse_count
from wincore_nb.magics.cell import compile_cell
from wincore_nb.views import frontend
from wincore_nb.views.widget_probe import probe_widget_support

if TYPE_CHECKING:
    from wincore_nb.diagnostics.recording.hardware_monitor import HardwareMonitor


@magics_class
class HardwareMagics(Magics):
    """Magics that inspect the machine. At most one `%gpu` monitor runs at a time."""

    shell: Any
    _monitor: HardwareMonitor | None = None

    @magic_arguments()
    @argument("switch", nargs="?", choices=("on", "off"), default="on", help="off stops the charts")
    @argument("--once", action="store_true", help="show one sample, without charts")
    @argument("--window", type=parse_count, default=300, metavar="SECONDS", help="the charts' time range")
    @no_var_expand
    @line_magic
    def gpu(self, line: str) -> Any:
        """Chart temperature, VRAM, utilization, power and clocks while other cells run.

        Example::

            %gpu
            %gpu off
        """
        options = parse_arguments(self.gpu, line)
        if options.switch == "on" and (options.once or not frontend.get_kernel()):
            return wc.gpu_status()
        self.switch_off()
        if options.switch == "on":
            with convert_usage_errors():
                self._monitor = wc.watch_gpu(options.window)
        return None

    def switch_off(self) -> None:
        """Stop the `%gpu` monitor, if one is running."""
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.stop()

    @magic_arguments()
    @no_var_expand
    @line_magic
    def spec(self, line: str) -> Any:
        """Show this machine's CPU, RAM, GPUs and versions.

        Example::

            %spec
        """
        parse_arguments(self.spec, line)
        return wc.spec.get_system_spec()

    @magic_arguments()
    @argument("--full", action="store_true", help="also run a kernel on each GPU, in a fresh process")
    @no_var_expand
    @line_magic
    def doctor(self, line: str) -> Any:
        """Check this environment for configuration problems, and show how to fix them.

        Example::

            %doctor
        """
        options = parse_arguments(self.doctor, line)
        return wc.doctor.check_environment(options.full, widget_loaded=probe_widget_support())

    @magic_arguments()
    @argument("--free", action="store_true", help="free memory held only by tracebacks and old outputs")
    @argument("--device", help="as a cell magic: one GPU, or cpu for RAM; by default every GPU used")
    @no_var_expand
    @output_can_be_silenced
    @line_cell_magic
    def vram(self, line: str, cell: str | None = None) -> Any:
        """Show which variables hold memory. As a cell magic, show the cell's peak and allocating lines.

        Example::

            %vram
            %vram --free
        """
        __tracebackhide__ = True
        options = parse_arguments(self.vram, line)
        if options.device if cell is None else options.free:
            raise UsageError("--free is valid only with %vram, and --device only with %%vram.")
        if cell is None:
            return wc.memory.free() if options.free else wc.memory.holders()
        run_cell = compile_cell(self.shell, cell)
        with convert_usage_errors():
            tracking = wc.memory.track(options.device)
        track = None
        try:
            with tracking as track:
                return run_cell()
        finally:
            if track:
                wc.show(track)

    @magic_arguments()
    @argument("file", nargs="?", help="the saved output of `nvidia-smi topo -m` from another machine")
    @argument("--bench", action="store_true", help="check and time the collectives")
    @argument(
        "-n", "--nprocs", type=parse_count, help="with --bench: how many ranks; by default, one for each GPU"
    )
    @argument("--cpu", action="store_true", help="with --bench: run the ranks on the CPU")
    @argument("--model", metavar="VARIABLE", help="with --bench: predict this model's scaling")
    @argument(
        "--step-time",
        type=float,
        metavar="SECONDS",
        help="the model's step time on one rank; by default, the last run's",
    )
    @no_var_expand
    @line_cell_magic
    def topology(self, line: str, cell: str | None = None) -> Any:
        """Show the GPU links and the DDP plan. As a cell magic, parse pasted `nvidia-smi topo -m` output.

        Example::

            %topology
            %topology server.txt
            %topology --bench --model model
        """
        file = (options := parse_arguments(self.topology, line)).file
        if options.bench and not (file or cell):
            return self._benchmark_collectives(options)
        if options.bench or options.nprocs or options.cpu or options.model or options.step_time:
            raise UsageError(
                "-n, --cpu, --model and --step-time require --bench, which measures this machine "
                "and cannot be combined with a file or a cell."
            )
        if file is None and cell is None:
            return wc.multigpu.detect_topology_with_plan()
        with convert_usage_errors():
            return wc.multigpu.load_topology(file) if cell is None else wc.multigpu.parse_topology(cell)

    def _benchmark_collectives(self, options: Any) -> Any:
        """Run `%topology --bench`, and predict the scaling of `--model` if given."""
        model = self.shell.user_ns.get(options.model)
        last_run = wc.last_run()
        step_s = options.step_time or (last_run and last_run.status().step_s)
        if options.model and not (hasattr(model, "parameters") and step_s):
            raise UsageError(
                f"--model {options.model} must name a variable that holds a model, "
                "and requires --step-time or a watched run."
            )
        with convert_usage_errors():
            report = wc.multigpu.benchmark_collectives(options.nprocs, cpu=options.cpu)
            if not (options.model and step_s):
                return report
            wc.show(report)
            return report.predict(model, step_s)
