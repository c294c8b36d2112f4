"""The `%%watch` cell magic, and the `%watch on`, `%watch off` and `%watch --follow` line magics."""

from __future__ import annotations

import argparse
import keyword
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand, output_can_be_silenced
from IPython.core.magic_arguments import argument, magic_arguments

import wincore_nb as wc
from wincore_nb.diagnostics.watch_options import WATCH_FLAGS, get_watch_arguments
from wincore_nb.magics.arguments import convert_usage_errors, evaluate_expression, parse_arguments
from wincore_nb.magics.cell import compile_cell, suppress_cell_exception

if TYPE_CHECKING:
    from wincore_nb.api import WatchContext
    from wincore_nb.views.run_follower import RunFollower

# The watch options that `%%ddp` also accepts. Its ranks have no thermal guard.
_RECORDING_OPTIONS = tuple(name for name in WATCH_FLAGS if name != "max_temp")


def _create_watch_argument(option_name: str) -> Any:
    """Return a decorator that adds the flag of a `WatchOptions` field to a magic."""
    flag, settings = WATCH_FLAGS[option_name]
    return argument(flag, **settings)


def add_recording_options(magic: Any) -> Any:
    """Add the flags of `_RECORDING_OPTIONS`, and `--as`, to a magic. Use it as a decorator."""
    add_as = argument("--as", dest="variable", metavar="VARIABLE", help="assign the run to this variable")
    magic = add_as(magic)
    for option_name in reversed(_RECORDING_OPTIONS):  # the help lists the last decorator first
        magic = _create_watch_argument(option_name)(magic)
    return magic


def validate_variable_name(name: str | None) -> None:
    """Raise UsageError if the value of `--as` cannot be a variable name."""
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"--as must be a valid variable name, got {name!r}.")


def evaluate_watch_arguments(shell: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `wc.watch`, with `--config` evaluated in the user's namespace."""
    return get_watch_arguments(options, lambda expression: evaluate_expression(shell, expression, "--config"))


def _create_watch_context(shell: Any, options: argparse.Namespace) -> WatchContext:
    with convert_usage_errors():
        return wc.watch(**evaluate_watch_arguments(shell, options))


@magics_class
class WatchMagics(Magics):
    """Implements `watch`, and holds the multi-cell watch or follower that its line form opens."""

    shell: Any
    _multi_cell_watch: WatchContext | None = None
    _follower: RunFollower | None = None

    @magic_arguments()
    @argument("switch", nargs="?", choices=("on", "off"), help="as a line magic: watch every cell until off")
    @add_recording_options
    @_create_watch_argument("max_temp")
    @argument(
        "--follow", metavar="RUN", help="as a line magic: show a run that other processes are recording"
    )
    @no_var_expand
    @output_can_be_silenced
    @line_cell_magic
    def watch(self, line: str, cell: str | None = None) -> Any:
        """Show a live dashboard of the training in this cell; %watch on|off spans several cells.

        Example::

            %%watch --name baseline --as run
            for x, y in loader:
                loss = F.cross_entropy(model(x), y)
                loss.backward(); optimizer.step(); optimizer.zero_grad()
        """
        __tracebackhide__ = True
        options = parse_arguments(self.watch, line)
        validate_variable_name(options.variable)
        if options.follow:
            if cell is not None or options.switch:
                raise UsageError(
                    "--follow takes no cell and no on|off. Use %watch --follow RUN, and %watch off to end it."
                )
            self._close_follower()
            with convert_usage_errors():
                self._follower = wc.follow(options.follow)
            return self._assign_run(options, self._follower.run)
        if (cell is None) == (options.switch is None):
            raise UsageError("Put %%watch on the first line of a cell, or use %watch on and %watch off.")
        if cell is not None:
            run_cell = compile_cell(self.shell, cell)
            with _create_watch_context(self.shell, options) as run:
                self._assign_run(options, run)
                return run_cell()
        elif options.switch == "on":
            self._open_multi_cell_watch(options)
        elif self._multi_cell_watch or self._follower:
            self.switch_off()
        else:
            print("%watch is not on.")
        return None

    def _assign_run(self, options: argparse.Namespace, run: object) -> None:
        """Assign `run` to the variable that `--as` names, if any."""
        if options.variable:
            self.shell.user_ns[options.variable] = run

    def _open_multi_cell_watch(self, options: argparse.Namespace) -> None:
        # Created first, so that invalid options leave the current watch open.
        context = _create_watch_context(self.shell, options)
        self.switch_off()
        self._assign_run(options, context.__enter__())
        self._multi_cell_watch = context
        self._restore_exception_handler = suppress_cell_exception(self.shell, wc.diagnostics.StopTraining)
        self.shell.events.register("pre_run_cell", self._on_pre_run_cell)
        self.shell.events.register("post_run_cell", self._on_post_run_cell)

    def _on_pre_run_cell(self, info: Any) -> None:
        if self._multi_cell_watch and (session := self._multi_cell_watch.session):
            session.set_suspended(False)

    def _on_post_run_cell(self, result: Any) -> None:
        if self._multi_cell_watch and (session := self._multi_cell_watch.session):
            session.set_suspended(True)
            if session.is_stopping:
                self.switch_off(wc.diagnostics.StopTraining())

    def _close_follower(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.close()

    def switch_off(self, cause: BaseException | None = None) -> None:
        """Close the follower and the multi-cell watch. `cause` determines the run's end state."""
        self._close_follower()
        context, self._multi_cell_watch = self._multi_cell_watch, None
        if context:
            self._restore_exception_handler()
            self.shell.events.unregister("pre_run_cell", self._on_pre_run_cell)
            self.shell.events.unregister("post_run_cell", self._on_post_run_cell)
            context.__exit__(None, cause, None)
