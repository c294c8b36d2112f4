"""Follows the capture and the replays of CUDA graphs, for a `LoopObserver`."""

from __future__ import annotations

from types import FrameType

from wincore_nb.diagnostics.nan_guards.graph_recording import GraphRecording, recordings
from wincore_nb.diagnostics.nan_guards.loop_observer import LoopObserver, LoopRegion


def begin_capture(observer: LoopObserver, frame: FrameType) -> None:
    if observer.is_recording:  # a compiled or graphed model captures inside its own call
        observer.read_deferred_checks()
        observer.capture, observer.recorder.is_capturing = GraphRecording(), True
        observer.recorder.unlink_results()


def begin_capture_end(observer: LoopObserver, frame: FrameType) -> None:
    if observer.is_recording and (recording := observer.capture):
        observer.capture, observer.recorder.is_capturing = None, False
        observer.recorder.unlink_results()
        if recording.passes:
            recordings[frame.f_locals["self"]] = recording


def begin_graph_replay(observer: LoopObserver, frame: FrameType) -> LoopRegion | None:
    if not observer.is_recording or not (recording := recordings.get(frame.f_locals["self"])):
        return None
    observer.read_deferred_checks()
    passes = recording.save_passes(observer.recorder.batches)

    def check_graph(_: object) -> None:
        for guard in observer.guards:
            for backward_pass in passes:
                guard.add_backward_pass(backward_pass)
            if recording.optimizers:
                guard.check_step(recording.optimizers[0], recording.gradients, recording.is_scaled)

    return LoopRegion(frame, "step" if recording.optimizers else "other", check_graph)
