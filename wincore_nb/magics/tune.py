"""The `%%tune` cell magic, and the `%tune` line magic."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments

import wincore_nb as wc
from wincore_nb._utils.tune_options import TUNE_FLAGS
from wincore_nb.magics.arguments import convert_usage_errors, evaluate_expression, parse_arguments
from wincore_nb.magics.cell import compile_cell_function, parse_training_cell

if TYPE_CHECKING:
    from wincore_nb.tune import TuneReport

_ROLES = ("step", "model", "loader")


@magics_class
class TuneMagics(Magics):
    """Provides `%%tune`, which calls `wc.tune_training`, and `%tune`, which calls `wc.tune.search`."""

    shell: Any

    @magic_arguments()
    @argument(
        "step", nargs="?", help="as a line magic: a function that trains on one batch; `step` by default"
    )
    @argument("model", nargs="?", help="the model that it trains; `model` by default")
    @argument("loader", nargs="?", help="the source of batches; `loader` by default")
    @argument("--budget", **TUNE_FLAGS["--budget"])
    @argument("--max-memory", **TUNE_FLAGS["--max-memory"])
    @argument("--only", **TUNE_FLAGS["--only"])
    @argument("--skip", **TUNE_FLAGS["--skip"])
    @argument(
        "--apply", action="store_true", help="then run the cell in full, watched, with the best changes"
    )
    @argument(
        "--run", help="the run whose verdict orders the trials: a variable, name or id; the last by default"
    )
    @argument("--also", metavar="EXPR", help="a list of additional objects to restore after the trials")
    @no_var_expand
    @line_cell_magic
    def tune(self, line: str, cell: str | None = None) -> object:
        """Try loader, precision, optimizer and compile settings on this cell's loop; print the best as code.

        Weights, optimizer state, RNG states and torch's backend flags are restored afterwards. The line
        form, %tune step model loader, tunes a function that trains on one batch.

        Example::

            %%tune --budget 120
            for x, y in loader:
                loss = F.cross_entropy(model(x.cuda()), y.cuda())
                loss.backward(); optimizer.step(); optimizer.zero_grad()
        """
        __tracebackhide__ = True
        options = parse_arguments(self.tune, line)
        if cell is not None and options.step:
            raise UsageError(f"%%tune takes no step, got {options.step!r}. Use %tune for a step function.")
        if cell is None and options.apply:
            raise UsageError(
                "--apply runs a cell, so it needs %%tune on the first line of the training cell."
            )
        also = [evaluate_expression(self.shell, options.also, "--also")] if options.also else []
        with convert_usage_errors():
            run = options.run and self.shell.user_ns.get(options.run)
            if options.run and not isinstance(run, wc.Run):
                run = wc.load_run(options.run)
        settings = {
            "budget_s": options.budget,
            "max_memory": options.max_memory,
            "only": options.only,
            "skip": options.skip,
            "run": run,
            "also": also,
        }
        try:
            if cell is None:
                names = {role: getattr(options, role) or role for role in _ROLES}
                step, model, loader = [
                    evaluate_expression(self.shell, expression, f"the {role} argument")
                    for role, expression in names.items()
                ]
                return wc.tune.search(
                    step, model, loader, **settings, variables=self.shell.user_ns, names=names
                )
            tree, filename = parse_training_cell(self.shell, cell)
            report = wc.tune_training(compile_cell_function(self.shell, tree, filename), **settings)
            if not options.apply:
                return report
            _run_with_recipe(self.shell, tree, filename, report)
            return None
        except wc.tune.TuneError as error:  # an error in the user's own code keeps its traceback
            raise UsageError(str(error)) from None


def _run_with_recipe(shell: Any, tree: ast.Module, filename: str, report: TuneReport) -> None:
    """Show `report`, and run the cell in full under a watch, with the report's code in effect."""
    from wincore_nb.tune.recipe_injection import inject_sections, paste_sections

    __tracebackhide__ = True
    wc.show(report)
    if isinstance(report, wc.tune.MemoryFitReport) and report.best is None:
        raise UsageError("No recipe fits in memory, so --apply did not run the cell.")
    other_sections = paste_sections(tree, filename, report.sections)
    train_fn = compile_cell_function(shell, tree, filename)
    with inject_sections(other_sections), wc.watch():
        train_fn()
