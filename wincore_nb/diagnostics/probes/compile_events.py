"""Records which steps ran `torch.compile`, and the fallbacks and recompiles that `safe_compile` reports."""

from __future__ import annotations

import sys
from collections import deque
from dataclasses import replace

from torch.optim import Optimizer

from wincore_nb.compile import CompileReport
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.record import Entry, Event


class CompileEventProbe(Probe):
    """Sets the `compiled` column, and adds a note for each fallback or recompile."""

    name = "compile"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._attempt_count = _count_compile_attempts()
        self._text_by_topic: dict[str, str] = {}
        self._notes: deque[Event] = deque()

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if (attempt_count := _count_compile_attempts()) != self._attempt_count:
            self._attempt_count = attempt_count
            self.context.set_column("compiled", True)

    def on_compile_report(self, report: CompileReport, has_compiled: bool) -> None:
        # One topic per name, since a model may compile many identical blocks. A later note replaces it.
        topic = f"{'fallback' if report.fallback else 'recompiles'} of {report.name}"
        if not has_compiled and report.fallback and topic in self._text_by_topic:
            return
        if fallback := report.fallback:  # a run stores the exception's type and not its message
            report = replace(report, fallback=replace(fallback, cause=fallback.cause.partition(":")[0]))
        text = report.format_fallback() or report.format_recompiles()
        if text and self._text_by_topic.get(topic) != text:
            self._text_by_topic[topic] = text
            prefix = f"Step {self.context.optimizers.latest_step_count:,}: " if has_compiled else ""
            self._notes.append(Event("note", {"topic": topic, "text": prefix + text}))

    def collect_entries(self, final: bool) -> list[Entry]:
        return [self._notes.popleft() for _ in range(len(self._notes))]


def _count_compile_attempts() -> int:
    """Count dynamo's attempts, since one that fails or finds no graph also takes time."""
    metrics = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return len(metrics.get("_compile.compile_inner", ()))
