"""Isolates trial steps from watched runs, the notebook's output, files and remote services."""

from __future__ import annotations

import gc
import io
import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial

import torch

from wincore_nb._torch.patches import Patches
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb._utils.ipython_shell import get_ipython_shell
from wincore_nb.diagnostics import LiveRun
from wincore_nb.diagnostics.recording.watch_session import suspend_watch
from wincore_nb.experiment.external_effects import intercept_external_effects
from wincore_nb.experiment.open_handles import discard_call, replace_in_scope
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.experiment.trainer_checkpoints import disable_trainer_checkpoints
from wincore_nb.experiment.write_guard import WriteGuard, guard_writes
from wincore_nb.io import Checkpointer


@contextmanager
def isolate_side_effects(snapshot: StateSnapshot) -> Iterator[WriteGuard]:
    """Contain the side effects of the block, and restore `snapshot` on exit.

    Raises:
        WriteBlockedError: The block attempted a side effect that cannot be contained.
    """
    patches = Patches()
    with suspend_watch(), redirect_stdout(io.StringIO()):
        try:
            with guard_writes() as guard:
                scope = guard.scope
                # A save would also be recorded in the saver's lineage.
                block_save = partial(scope.block_write, "Checkpointer.save")
                replace_in_scope(Checkpointer, "save", lambda *_, **__: block_save(), scope, patches)
                patches.set_attribute(LiveRun, "log", discard_call)
                intercept_external_effects(scope, patches)
                disable_trainer_checkpoints(scope, patches)
                if shell := get_ipython_shell():
                    replace_in_scope(shell.display_pub, "publish", discard_call, scope, patches)
                    replace_in_scope(shell.display_pub, "clear_output", discard_call, scope, patches)
                patches.add_undo_callback(partial(_close_new_figures, _list_figure_numbers()))
                yield guard
        finally:
            with defer_interrupts(timeout_s=math.inf):
                try:
                    snapshot.restore_state(includes_data=True)
                finally:
                    patches.undo()


@contextmanager
def release_trial_memory() -> Iterator[None]:
    """Release the GPU memory that trials in the block used, also after an interrupt."""
    __tracebackhide__ = True
    try:
        yield
    except KeyboardInterrupt as interrupt:
        traceback.clear_frames(interrupt.__traceback__)  # IPython would keep the frames' tensors alive
        raise
    finally:
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def _list_figure_numbers() -> list[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot.get_fignums() if pyplot else []


def _close_new_figures(earlier_numbers: list[int]) -> None:
    """Close the figures that trials drew, which the notebook would show at the end of the cell."""
    for number in set(_list_figure_numbers()) - set(earlier_numbers):
        sys.modules["matplotlib.pyplot"].close(number)
