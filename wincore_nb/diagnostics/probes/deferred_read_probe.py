"""The base class of probes that reduce values on a device, and check them once they reach the host."""

from __future__ import annotations

from wincore_nb.diagnostics.probes.deferred_reader import DeferredReader
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.record import Entry


class DeferredReadProbe(Probe):
    """Runs the callbacks of `reader` whenever the run's entries are collected."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.reader = DeferredReader(context.readback)

    def collect_entries(self, final: bool) -> list[Entry]:
        self.reader.run_callbacks(wait=final)
        return []
