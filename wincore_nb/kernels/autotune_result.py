"""The result of `autotune`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from wincore_nb.kernels.kernel import Kernel
from wincore_nb.kernels.webgpu.shader import Shader
from wincore_nb.results.formatting import DASH, format_count, format_precise_duration
from wincore_nb.results.result import Bar, BarChart, Cell, Message, Result, ResultView, Table

LaunchOptionsFactory = Callable[..., Mapping[str, Any]]
_MAX_BARS, _MAX_ROWS = 12, 40


@dataclass(frozen=True)
class AutotuneTrial:
    """The median time of one variant, or the reason that it was rejected."""

    settings: dict[str, Any]
    seconds: float | None
    rejection_reason: str | None = None
    registers: int | None = None

    def format_settings(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    def get_sort_key(self) -> float:
        """Return the time in seconds, or infinity for a rejected variant."""
        return inf if self.seconds is None else self.seconds


@dataclass(frozen=True)
class Tuning(Result):
    """The result of `autotune`. Call it with the kernel's arguments to run the fastest variant.

    Attributes:
        kernel: The winning variant, compiled.
        launch: The `launch` argument of `autotune`.
        trials: The variants that were tried, with the winner first.
        gpu: The name of the GPU.
        remembered: Whether the winner was loaded from the disk cache.
    """

    kernel: Kernel | Shader
    launch: LaunchOptionsFactory
    trials: list[AutotuneTrial]
    gpu: str
    remembered: bool

    @property
    def best(self) -> dict[str, Any]:
        """The settings of the winning variant."""
        return dict(self.trials[0].settings)

    def __call__(self, *arguments: Any, stream: Any = None) -> None:
        """Launch the winning variant.

        Args:
            *arguments: The kernel's arguments.
            stream: For a CUDA kernel, the stream. The default is torch's current stream.
        """
        stream_option = {} if stream is None else {"stream": stream}
        self.kernel(*arguments, **self.launch(self.best, *arguments), **stream_option)

    def build_view(self) -> ResultView:
        winner = self.trials[0]
        timed = [trial for trial in self.trials if trial.seconds]
        rejected = [trial for trial in self.trials if trial.rejection_reason]
        title = f"Tuned {self.kernel.name} on {self.gpu}"
        figures = [(format_precise_duration(winner.seconds), "per call")]
        if self.remembered:
            text = (
                f"{winner.format_settings()} is the cached winner for similar shapes, and matches the "
                "reference for these arguments. Pass retune=True to search again."
            )
            return ResultView(title, figures, [Message("good", text)])
        figures += [(f"{len(timed):,}", "correct"), (f"{len(rejected):,}", "rejected")]
        text = f"{winner.format_settings()} is the fastest of {format_count(len(timed), 'correct variant')}"
        text += (
            f", and {timed[-1].get_sort_key() / winner.get_sort_key():.1f} times as fast as the slowest."
            if timed[1:]
            else "."
        )
        charted = timed if len(timed) <= _MAX_BARS else [*timed[: _MAX_BARS - 1], timed[-1]]
        bars = [
            Bar(
                trial.format_settings(),
                trial.get_sort_key(),
                format_precise_duration(trial.seconds),
                trial is winner,
            )
            for trial in charted
        ]
        shown = [*timed[: _MAX_ROWS - min(len(rejected), _MAX_ROWS // 2)], *rejected][:_MAX_ROWS]
        is_cuda = isinstance(self.kernel, Kernel)
        rows = [
            [
                *map(str, trial.settings.values()),
                format_precise_duration(trial.seconds),
                *[str(trial.registers or DASH)] * is_cuda,
                Cell(trial.rejection_reason, level="warning")
                if trial.rejection_reason
                else f"{trial.get_sort_key() / winner.get_sort_key():.2f}×",
            ]
            for trial in shown
        ]
        omitted_count = len(self.trials) - len(shown)
        return ResultView(
            title,
            figures,
            [Message("good", text)],
            [Table([*winner.settings, "Time", *["Registers"] * is_cuda, "Relative time"], rows)],
            [f"And {omitted_count:,} more, in .to_frame()."] if omitted_count else [],
            bar_charts=[BarChart("Time per call" + ", with a cold L2 cache" * is_cuda, bars)],
        )

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        return [
            {
                **trial.settings,
                "seconds": trial.seconds,
                "registers": trial.registers,
                "fault": trial.rejection_reason,
            }
            for trial in self.trials
        ]
