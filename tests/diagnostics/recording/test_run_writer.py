"""Tests of when a run's writer collects entries."""

import pytest

from wincore_nb.diagnostics.recording.live_run import LiveRun
from wincore_nb.diagnostics.recording.run_writer import RunWriter


def test_tick_callback_reads_record_without_collecting_again():
    writer, seen_values = RunWriter("ticks", save=False), []
    run = LiveRun(writer)

    def read_latest_value():
        run.log(val_loss=1.0, step=2)
        seen_values.append(run.status().val_loss.value)

    run.log(val_loss=2.0, step=1)
    writer.add_tick_callback(read_latest_value)
    writer._run_tick()
    assert seen_values == [2.0]
    assert run.status().val_loss.value == pytest.approx(1.0)
    writer.close("finished")
