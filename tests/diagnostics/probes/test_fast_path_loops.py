"""Loops that stay on the fast path, on the CPU, on a GPU, and on the CPU with simulated CUDA events."""

import gc
import random
from collections import Counter
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import wincore_nb as wc
from tests.training import compute_loss, create_loader, create_mlp
from wincore_nb.diagnostics.probes import phase_tracker, sampling_schedule
from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.fast_path import FastPathBuffer
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.scalar_queue import ScalarQueue

STEP_COUNT = 200
CPU_INDEX = -1  # what `Tensor.get_device` returns


class SimulatedClock:
    """A `CudaClock` whose GPU finishes all work at once, unless `is_stalled` is set."""

    def __init__(self):
        self.index, self.indices, self.free_events, self.stream = CPU_INDEX, (CPU_INDEX,), [], self
        self.is_stalled, self.event_count = False, 0

    def record_event(self):
        self.event_count += 1
        time_s, is_late = perf_counter(), self.is_stalled
        return SimpleNamespace(
            time_s=time_s,
            query=lambda: not (is_late and self.is_stalled),
            synchronize=lambda: None,
            elapsed_time=lambda end: 1000 * (end.time_s - time_s),
        )

    def query(self):
        return not self.is_stalled

    def update_stream(self):
        pass

    def is_stream_current(self):
        return True


@pytest.fixture(autouse=True)
def force_fast_path(monkeypatch):
    monkeypatch.setattr(sampling_schedule, "_MAX_FAST_STEP_S", float("inf"))


@pytest.fixture
def simulated_clock(monkeypatch):
    clock = SimulatedClock()
    monkeypatch.setattr(phase_tracker, "create_clock", lambda gpus: clock)
    monkeypatch.setattr(OptimizerInfo, "update_devices", lambda info, _: setattr(info, "gpus", clock.indices))
    stats = {"allocated_bytes": {"all": {"current": 0}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda index: stats)
    return clock


def set_host_bound(monkeypatch, is_host_bound):
    fixed = property(lambda _: is_host_bound, lambda *_: None)
    monkeypatch.setattr(sampling_schedule.SamplingSchedule, "is_host_bound", fixed, raising=False)


@pytest.fixture(
    params=[
        ("cpu", False),
        ("simulated", False),
        ("simulated", True),
        pytest.param(("cuda", False), marks=pytest.mark.gpu),
        pytest.param(("cuda", True), marks=pytest.mark.gpu),
    ],
    ids=lambda param: param[0] + "-host-bound" * param[1],
)
def loop_device(request, monkeypatch):
    name, is_host_bound = request.param
    set_host_bound(monkeypatch, is_host_bound)
    if name == "simulated":
        request.getfixturevalue("simulated_clock")
    return "cuda" if name == "cuda" else "cpu"


@pytest.fixture
def fast_step_counts(monkeypatch):
    """Count the fast path's steps by optimizer label."""
    counts, original = Counter(), FastPathBuffer.__init__

    class CountingList(list):
        def __iadd__(self, fields):
            counts[fields[0].table.key] += 1
            return super().__iadd__(fields)

    def initialize(buffer, *args):
        original(buffer, *args)
        buffer._step_fields = CountingList()

    monkeypatch.setattr(FastPathBuffer, "__init__", initialize)
    return counts


def watch_sparsely():
    return wc.watch(every=50, quiet=True)


def create_batch():
    return next(iter(create_loader()))


@pytest.mark.parametrize("fused", [False, True])
def test_scaler_records_loss_scale_and_skipped_steps(fused, loop_device, fast_step_counts):
    model, batch, rng, expected = create_mlp(loop_device), create_batch(), random.Random(0), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(loop_device, growth_interval=9)
    with watch_sparsely() as run:
        for _ in range(STEP_COUNT):
            loss, overflows = compute_loss(model, batch, loop_device), rng.random() < 0.1
            scaler.scale(loss).backward()
            if overflows:
                model[0].weight.grad.fill_(np.inf)
            expected.append([loss.item(), scaler.get_scale(), overflows])
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert run.to_frame()[["loss", "loss_scale", "skipped"]].values.tolist() == expected
    assert run.notes == [] and fast_step_counts["Adam"] > 40


def test_accumulation_sums_losses_and_samples(loop_device, fast_step_counts):
    model, losses = create_mlp(loop_device), []
    optimizer = torch.optim.SGD(model.parameters(), np.float64(0.01))
    started_s = perf_counter()
    with watch_sparsely() as run:
        for batch in create_loader(2 * 2 * STEP_COUNT, 2):
            (loss := compute_loss(model, batch, loop_device) / 2).backward()
            losses.append(loss.item())
            if len(losses) % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    wall_s, frame = perf_counter() - started_s, run.to_frame()
    assert frame.loss.tolist() == np.reshape(losses, (-1, 2)).sum(axis=1).tolist()
    assert set(frame.samples) == {4} and set(frame.lr) == {0.01} and fast_step_counts["SGD"] > 80
    assert (frame.step_s > 0).all() and frame.step_s.sum() < wall_s and run.notes == []


@pytest.mark.parametrize(("shares_loss", "interval"), [(True, 1), (False, 1), (False, 3)])
def test_two_optimizers_get_their_own_rows(shares_loss, interval, loop_device, fast_step_counts):
    model, batch, expected = create_mlp(loop_device), create_batch(), {"SGD": [], "Adam": []}
    first, second = torch.optim.SGD(model[0].parameters(), 0.01), torch.optim.Adam(model[3].parameters())
    with watch_sparsely() as run:
        for step in range(STEP_COUNT):
            for optimizer in (first, second) if step % interval == 0 else (first,):
                if optimizer is first or not shares_loss:
                    model.zero_grad()
                    (loss := compute_loss(model, batch, loop_device)).backward()
                optimizer.step()
                expected[type(optimizer).__name__].append(loss.item())
    assert {name: run.to_frame(name).loss.tolist() for name in expected} == expected
    assert run.notes == [] and min(fast_step_counts[name] for name in expected) > 10


def test_closure_and_loader_of_unknown_length(loop_device, fast_step_counts):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(create_loader(STEP_COUNT + 1).dataset)

    model, losses, sample_counts = create_mlp(loop_device), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def closure():
        optimizer.zero_grad()
        (loss := compute_loss(model, batch, loop_device)).backward()
        losses.append(loss.item())

    with watch_sparsely() as run:
        for _ in range(2):
            for batch in DataLoader(Stream(), 2):
                optimizer.step(closure)
                sample_counts.append(len(batch[0]))
    frame = run.to_frame()
    assert frame.loss.tolist() == losses and frame.samples.tolist() == sample_counts
    assert frame.epoch.tolist() == [0] * 101 + [1] * 101 and fast_step_counts["SGD"] > 40


@pytest.mark.parametrize("change", ["always", "once", "through_data"])
def test_loss_modified_in_place_is_exact_or_unmeasured(change, loop_device):
    model, batch, expected = create_mlp(loop_device), create_batch(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch_sparsely() as run:
        for step in range(STEP_COUNT):
            (loss := compute_loss(model, batch, loop_device)).backward()
            expected.append(loss.item())
            optimizer.step()
            if change == "through_data":
                loss.data *= 2
            elif change == "always" or step == STEP_COUNT - 14:
                loss *= 2
    frame = run.to_frame()
    is_measured = frame.loss.notna()
    assert frame.loss[is_measured].tolist() == np.array(expected)[is_measured].tolist()
    assert not frame.loss_nonfinite.any() and len(run.notes) == (not is_measured.all())
    assert (~is_measured).sum() <= {"always": 0, "once": 1, "through_data": STEP_COUNT - 32}[change]


def test_rows_wait_for_the_gpu_and_need_no_event_a_step(simulated_clock, monkeypatch):
    set_host_bound(monkeypatch, True)
    model, batch, losses = create_mlp(), create_batch(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train_steps(count):
        for _ in range(count):
            (loss := compute_loss(model, batch)).backward()
            optimizer.step()
            losses.append(loss.item())

    with wc.watch(every=1000, quiet=True) as run:
        train_steps(300)
        event_count = simulated_clock.event_count
        train_steps(100)
        assert simulated_clock.event_count - event_count < 50
        assert run.to_frame().loss.tolist() == losses
        simulated_clock.is_stalled = True
        train_steps(5)
        assert len(run.to_frame()) == 400
        simulated_clock.is_stalled = False
        assert run.to_frame().loss.tolist() == losses


@pytest.mark.parametrize("seed", range(5))
def test_queue_returns_each_value_under_any_flush_order(seed):
    rng, queue, expected = random.Random(seed), ScalarQueue(AsyncReadback()), {}
    queue.clock = clock = SimulatedClock()
    for value in map(float, range(600)):
        add_scalar = rng.choice([queue.add_loss, queue.add_loss, queue.add_constant])
        expected[add_scalar(torch.tensor(value))] = value
        if rng.random() < 0.01:
            clock.is_stalled = rng.random() < 0.5
            queue.flush()
            queue.read_completed_copies(wait=False)
            for handle in [handle for handle in expected if handle < queue.readable_count]:
                assert queue.pop_value(handle) == expected.pop(handle)
    clock.is_stalled = False
    queue.flush()
    queue.read_completed_copies(wait=True)
    assert {handle: queue.pop_value(handle) for handle in expected} == expected
    assert queue.readable_count == queue.added_count and not queue.clones_losses


def test_write_through_data_invalidates_later_batches_that_start_with_zero():
    queue, expected = ScalarQueue(AsyncReadback()), {}
    queue.clock = SimulatedClock()
    for values in ([1.0] * 32, [0.0, 3.0]):
        for value in values:
            expected[queue.add_loss(loss := torch.tensor(value))] = value
            loss.data *= 2
        queue.flush()
    queue.read_completed_copies(wait=True)
    assert [queue.pop_value(handle) for handle in expected] == [1.0] * 32 + [0.0, None]


def test_fast_steps_store_no_containers_for_the_garbage_collector(simulated_clock, monkeypatch):
    set_host_bound(monkeypatch, True)
    model, batch = create_mlp(), create_batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with (watch := wc.watch(every=1000, quiet=True)):
        phases = watch.session._probe_manager.threads[0].phases
        while not phases.fast_path or phases.fast_path.step_count < 5:
            compute_loss(model, batch).backward()
            optimizer.step()
        stored = phases.fast_path._step_fields + phases.fast_path._losses
    assert {type(value) for value in stored if gc.is_tracked(value)} == {OptimizerInfo}


def test_scheduled_exits_start_no_copy(simulated_clock, monkeypatch):
    set_host_bound(monkeypatch, True)
    model, batch, losses = create_mlp(), create_batch(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with (watch := watch_sparsely()) as run, watch.session._writer.lock:  # the lock blocks the flush thread
        queue = watch.session._probe_manager.threads[0].steps.scalars
        for _ in range(100):
            (loss := compute_loss(model, batch)).backward()
            optimizer.step()
            losses.append(loss.item())
        assert queue.added_count > 60 and len(queue._copies) == 1  # that of the initial clones
    assert run.to_frame().loss.tolist() == losses


def test_later_samples_avoid_inspected_steps(monkeypatch):
    monkeypatch.setattr(sampling_schedule.SamplingSchedule, "_choose_interval", lambda *_: 16)
    model, batch = create_mlp(), create_batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with wc.watch(quiet=True) as run:
        for _ in range(40):
            compute_loss(model, batch).backward()
            optimizer.step()
    frame = run.to_frame()
    inspected_steps = {*range(8), 16, 32}
    assert set(frame.step[frame.grad_norm.notna()]) == inspected_steps | {17, 33}
