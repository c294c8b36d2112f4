"""Creates the probes of one watch, and collects their entries for the run."""

from __future__ import annotations

from collections.abc import Iterable
from threading import Thread, current_thread
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch

from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.check_reporter import CheckReporter
from wincore_nb.diagnostics.probes.error_boundary import ProbeErrorBoundary
from wincore_nb.diagnostics.probes.graphs import CapturedGraphs
from wincore_nb.diagnostics.probes.manual_updates import ManualUpdate
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, OptimizerRegistry, OptimizerTracker
from wincore_nb.diagnostics.probes.phase_tracker import PhaseTracker
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.diagnostics.probes.probe_hooks import ProbeHooks
from wincore_nb.diagnostics.probes.probe_host import ProbeHost
from wincore_nb.diagnostics.probes.resumed_steps import shift_finding_steps
from wincore_nb.diagnostics.probes.row_collector import RowCollector
from wincore_nb.diagnostics.probes.step_tracker import StepTracker
from wincore_nb.diagnostics.probes.thread_probes import ThreadProbes
from wincore_nb.record import Entry, Event
from wincore_nb.record.schema import STEP_COLUMNS
from wincore_nb.results.formatting import format_count

if TYPE_CHECKING:
    from wincore_nb.diagnostics.training_control import TrainingControl
    from wincore_nb.diagnostics.watch_options import WatchOptions


class ProbeManager:
    """Keeps a `ThreadProbes` for each training thread, and is the run's source of training entries.

    Args:
        host: The watch's callbacks.
        control: Pause and stop requests.
        options: The watch's options, with the `on_nan` that is in effect.
        owner: The thread that opened the watch.
        probe_classes: The probes to create on each thread, if `options` enables them.
    """

    def __init__(
        self,
        host: ProbeHost,
        control: TrainingControl,
        options: WatchOptions,
        owner: Thread,
        probe_classes: Iterable[type[Probe]],
    ) -> None:
        self.readback = AsyncReadback()
        self.threads: list[ThreadProbes] = []
        self._host, self._control = host, control
        # `options` is not stored, because its reference to the model would keep the model alive.
        self._get_model = (lambda: None) if options.model is None else ref(options.model)
        self._every, self._skips_nan = options.every, options.on_nan != "continue"
        self._probe_classes = [cls for cls in probe_classes if cls.is_enabled(options, host)]
        probe_columns = (column for cls in self._probe_classes for column in cls.columns)
        self._optimizers = OptimizerRegistry(tuple(dict.fromkeys((*STEP_COLUMNS, *probe_columns))))
        self._captured_graphs = CapturedGraphs()
        self._rows = RowCollector(host)
        self._probe_facts: dict[str, Any] = {}
        self._written_facts: dict[str, object] = {}
        self._create_probes(owner).steps.is_training_thread = True

    def get_probes(self, thread: Thread, create: bool = False) -> ThreadProbes | None:
        """Return the probes of `thread`. With `create`, reuse an exited thread's or create new ones."""
        for probes in self.threads:
            if probes.thread is thread:
                return probes
        if not create:
            return None
        try:
            for probes in self.threads:
                if not probes.thread.is_alive():
                    probes.reassign_thread(thread)
                    return probes
            return self._create_probes(thread)
        except Exception as error:
            self._host.report_error("training", error)
            return None

    def close(self) -> None:
        """Stop recording all threads."""
        for probes in self.threads:
            probes.suspend()

    def collect(self, final: bool) -> list[Entry]:
        """Return the entries that are new since the last call. Only the `final` call waits for the GPU."""
        with self.readback.lock:
            new_rows = [] if self.readback.capture_count else [*self._rows.collect_rows(final)]
        entries: list[Entry] = [*new_rows]
        for probes in list(self.threads):  # before the facts, which a probe may set as it collects
            if notify := probes.hooks.on_rows_built:
                for rows in new_rows:
                    notify(rows)
            entries += probes.hooks.collect_entries(final)
        facts, written = self._build_facts(final), self._written_facts
        if (latest := self._get_latest_optimizer()) and latest.first_step:
            entries, facts = shift_finding_steps(entries, facts, latest.first_step)
        if changed := {
            key: value for key, value in facts.items() if key not in written or written[key] != value
        }:
            self._written_facts = facts
            entries.insert(0, Event("fact", changed))
        self._add_limit_notes()
        if final:
            self._explain_missing_steps()
        return entries

    def get_threads(self) -> list[Thread]:
        """Return the threads that have probes, starting with the one that opened the watch."""
        return [probes.thread for probes in self.threads]

    def has_owner_trained(self) -> bool:
        """Return whether the thread that opened the watch has run a backward pass."""
        return self.threads[0].backward.total_count > 0

    def count_steps(self) -> int:
        """Return the number of optimizer steps on all threads, excluding those of an active fast path."""
        return sum(probes.steps.total_step_count for probes in self.threads)

    def get_last_step(self) -> int:
        """Return the number of the last step, or 0 before the first."""
        latest = self._get_latest_optimizer()
        return latest.first_step + latest.step_count - 1 if latest else 0

    def get_last_epoch(self) -> int | None:
        """Return the epoch of the last step, or None if it is unknown."""
        return latest.epoch if (latest := self._get_latest_optimizer()) else None

    def _get_latest_optimizer(self) -> OptimizerInfo | None:
        """Return the optimizer that stepped last on the calling thread, or else on the lead thread."""
        probes = self.get_probes(current_thread()) if len(self.threads) > 1 else self.threads[0]
        latest = probes.steps.optimizers.latest if probes else None
        return latest or self.threads[self._get_lead_index()].steps.optimizers.latest

    def count_remaining_samples(self) -> int | None:
        """Return the number of samples left in the training loader's current epoch, or None if unknown."""
        epoch = self.threads[self._get_lead_index()].steps.forward.epoch
        iterator = epoch.iterator() if epoch else None
        if epoch is None or iterator is None or epoch.batch_count is None or not epoch.settings["batch_size"]:
            return None
        return int((epoch.batch_count - iterator._num_yielded) * epoch.settings["batch_size"])

    def _create_probes(self, thread: Thread) -> ThreadProbes:
        context = ProbeContext(
            host=self._host,
            optimizers=OptimizerTracker(self._get_model(), self._optimizers, len(self.threads)),
            phases=PhaseTracker(),
            readback=self.readback,
            boundary=ProbeErrorBoundary(self._host.report_error),
            checks=CheckReporter(self._probe_facts, self.readback.lock),
            facts=self._probe_facts,
            step_columns=self._optimizers.step_columns,
            get_training_pass=lambda: steps.forward.epoch,
        )
        steps: StepTracker = StepTracker(
            context, ProbeHooks(self._probe_classes, context), self._control, self._every
        )
        self._rows.add_thread(steps)
        self.threads.append(probes := ThreadProbes(thread, steps, context.boundary, self._captured_graphs))
        return probes

    def _get_lead_index(self) -> int:
        """Return the index of the lead thread, which the run's facts describe: the newest optimizer's."""
        recorded = self._optimizers.recorded
        return recorded[-1].thread_index if recorded else 0

    def _build_facts(self, final: bool) -> dict[str, object]:
        index, infos = self._get_lead_index(), list(self._optimizers.recorded)
        lead = self.threads[index]
        forward, gpus = lead.steps.forward, lead.phases.gpus
        facts: dict[str, object] = {
            "torch": torch.__version__,
            "loader": forward.epoch and forward.epoch.settings,
            "validation_loader": forward.validation_epoch and forward.validation_epoch.settings,
            "gpu": gpus[0] if gpus else None,
            "gpus": list(gpus),
            "resumed": lead.steps.is_resumed,
            "syncs": lead.transfers.list_slowest_lines(),
            **self._probe_facts,
        }
        if len({info.thread_index for info in infos}) > 1:
            facts["threads"] = {info.table.key: info.thread_index for info in infos}
        if final:
            facts["trailing_s"] = self._rows.builders[index].get_trailing_seconds()
        return facts

    def _add_limit_notes(self) -> None:
        """Add a note for each thing in this run that cannot be recorded or protected."""
        add_note = self._host.add_note
        if self._optimizers.is_full:
            count = len(self._optimizers.recorded)
            add_note("optimizers", f"Only the first {count:,} optimizers of a run are recorded.")
        for probes in list(self.threads):
            if (latest := probes.steps.optimizers.latest) and (device := latest.untimed_device):
                add_note("phases", f"On {device}, only the step time and the data wait are timed.")
            if probes.steps.scalars.has_unmeasured_loss:
                add_note(
                    "loss",
                    "Some losses are not recorded, because they were modified in place after backward.",
                )
            if self._skips_nan and latest and isinstance(latest.optimizer(), ManualUpdate):
                add_note(
                    "on_nan", "on_nan cannot skip a hand-written update. Use an optimizer from torch.optim."
                )
            if self._skips_nan and probes.graphs.has_captured_step:
                add_note(
                    "on_nan",
                    "on_nan cannot skip an optimizer step inside a CUDA graph. "
                    "Call optimizer.step() after graph.replay() instead of capturing it.",
                )

    def _explain_missing_steps(self) -> None:
        threads, add_note = self.threads, self._host.add_note
        if any(probes.backward.optimizer_step_count for probes in threads):
            add_note("steps", "Optimizer steps taken inside a backward pass are not recorded.")
        elif self._optimizers.count:
            return
        elif replay_count := sum(probes.graphs.unknown_replay_count for probes in threads):
            add_note(
                "steps",
                f"No steps were recorded for {format_count(replay_count, 'CUDA graph replay')}. "
                "Capture the graph while watching to record each replay.",
            )
        elif backward_count := sum(probes.backward.total_count for probes in threads):
            add_note(
                "steps", f"Backward ran {format_count(backward_count, 'time')}, but no optimizer stepped."
            )
