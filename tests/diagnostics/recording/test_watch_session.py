"""Tests that a watch removes its hooks, contains probe errors and keeps no references."""

import copy
import gc
import io
import pickle
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optim
from torch.utils.data import dataloader

import wincore_nb as wc
from tests.training import compute_loss, create_loader, create_mlp, train_model, train_new_model
from wincore_nb.diagnostics.probes import backward_tracker
from wincore_nb.diagnostics.recording import run_writer


def get_torch_state():
    """Return everything that a watch may modify: class attributes, global hooks and threads."""
    owners = nn.Module, nn.Linear, nn.Sequential, torch.Tensor, torch.amp.GradScaler, torch.cuda.CUDAGraph
    owners += threading.Thread, dataloader.DataLoader, dataloader._BaseDataLoaderIter
    cache_attribute_names = "__slotnames__", "__annotations_cache__"
    attributes = [
        {k: v for k, v in vars(owner).items() if k not in cache_attribute_names} for owner in owners
    ]
    hooks = list(optim._global_optimizer_pre_hooks), list(optim._global_optimizer_post_hooks)
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("wincore")]
    return attributes, torch.autograd.backward, hooks, threads


@pytest.fixture(autouse=True)
def assert_torch_state_restored():
    train_new_model()
    before = get_torch_state()
    yield
    assert get_torch_state() == before


@pytest.mark.parametrize(
    ("error", "state"),
    [(ValueError("no"), "failed"), (KeyboardInterrupt(), "interrupted"), (SystemExit(0), "finished")],
)
def test_exception_propagates_and_sets_run_state(error, state):
    with pytest.raises(type(error)) as raised, wc.watch(quiet=True) as run:
        train_new_model()
        raise error
    assert raised.value is error
    assert (run.state, len(run.to_frame())) == (state, 8) and wc.load_run(run.path).state == state


def test_errors_caught_in_backward_and_step_do_not_affect_later_steps():
    model = create_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wc.watch(quiet=True) as run:
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.tensor(0.0).backward()
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        losses = train_model(model, optimizer, create_loader())
    assert run.to_frame().loss.tolist() == losses


def test_failing_probe_is_disabled_with_one_note(monkeypatch):
    monkeypatch.setattr(backward_tracker, "compute_gradient_norms", lambda _: 1 / 0)
    with wc.watch(quiet=True) as run:
        losses = train_new_model()
    (note,) = run.notes
    assert "gradient norm" in note and "ZeroDivisionError" in note
    assert run.to_frame().loss.tolist() == losses


def test_watched_model_supports_copy_save_export_and_lazy_init(device):
    with wc.watch(every=1, quiet=True) as run:
        model = create_mlp(device)
        train_model(model, torch.optim.SGD(model.parameters(), 0.1), create_loader(), device)
        file = io.BytesIO()
        torch.save(copy.deepcopy(model), file)
        nn.LazyLinear(4).to(device)(torch.ones(2, 8).to(device))
        if hasattr(torch.jit, "script"):  # the latest torch has none
            torch.jit.script(model)(torch.ones(2, 8, device=device))
        torch.export.export(model, (torch.ones(2, 8, device=device),))
        torch.fx.symbolic_trace(model)
    assert b"wincore" not in file.getvalue() and run.notes == []


def test_module_class_defined_during_watch_is_hooked_and_restored():
    batches = list(create_loader())
    with wc.watch(every=1, quiet=True) as run:

        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(8))

            def forward(self, x):
                return x * self.gain

        model = Scale()
        train_model(model, torch.optim.SGD(model.parameters(), 0.1), batches)
        assert pickle.loads(pickle.dumps(vars(Scale)["_compiled_call_impl"])) is None
    assert run.to_frame().samples.tolist() == [8] * 8 and list(run.layer_frame()) == ["gain"]
    assert "_compiled_call_impl" not in vars(Scale)


def test_deleted_model_is_freed_during_watch():
    with wc.watch(quiet=True) as run:
        references = []
        for _ in range(12):
            model = create_mlp()
            train_model(model, torch.optim.SGD(model.parameters(), 0.1), create_loader())
            references.append(weakref.ref(model[0].weight))
        del model
        gc.collect()
        assert [reference() for reference in references] == [None] * 12
    assert run.optimizers == ["SGD", *(f"SGD {n}" for n in range(2, 13))]
    assert run.status().steps == 96 and len(run.to_frame("SGD 7")) == 8


@pytest.mark.slow
def test_finished_runs_are_garbage_collected():
    references = []
    for _ in range(100):
        with wc.watch(quiet=True) as run:
            train_new_model(16)
        references.append(weakref.ref(run._writer))
    gc.collect()
    assert [reference() for reference in references[:-1]] == [None] * 99
    assert len(wc.list_runs()) == 100


def test_nested_watch_records_its_steps_exclusively():
    with wc.watch(quiet=True) as outer:
        train_new_model(16)
        with wc.watch(quiet=True) as inner:
            train_new_model(24)
            assert wc.last_run() is inner
        train_new_model(32)
    assert (len(outer.to_frame()), len(inner.to_frame())) == (6, 3)
    assert wc.last_run() is outer


def test_training_on_child_thread_is_recorded():
    with wc.watch(quiet=True) as run:
        thread = threading.Thread(target=train_new_model)
        thread.start()
        thread.join()
    assert len(run.to_frame()) == 8


@pytest.mark.slow
def test_loop_without_optimizer_step_gets_note_and_bounded_buffer():
    model, watch = create_mlp(), wc.watch(quiet=True)
    with watch as run:
        for batch in create_loader(8 * 1500):
            compute_loss(model, batch).backward()
        assert len(watch.session._probe_manager.threads[0].phases.buffer.marks) < 2100
    assert run.notes == ["Backward ran 1,500 times, but no optimizer stepped."]
    assert "optimizer_step_missing" in [issue.code for issue in run.issues] and run.to_frame().empty
    assert "cpu" in set(run.hardware_frame().device)


def test_stop_waits_for_all_optimizers_of_round():
    first, second = create_mlp(), create_mlp()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
    rounds = 0
    with wc.watch(quiet=True) as run:
        for batch in create_loader():
            train_model(first, optimizers[0], [batch])
            if rounds == 2:
                run.stop()
            train_model(second, optimizers[1], [batch])
            rounds += 1
        raise AssertionError("the loop ran to its end")
    assert (rounds, run.state, len(run.to_frame())) == (3, "stopped", 6)


def test_stop_during_accumulation_completes_step():
    model = create_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wc.watch(quiet=True) as run:
        for i, batch in enumerate(create_loader()):
            compute_loss(model, batch).backward()
            run.stop()
            if i % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    assert i == 3 and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_pause_is_excluded_from_step_time(device):
    model = create_mlp(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wc.watch(quiet=True) as run:
        train_model(model, optimizer, create_loader(), device)
        run.pause()
        assert run.state == "paused"
        started = time.perf_counter()
        threading.Timer(1.0, run.resume).start()
        train_model(model, optimizer, create_loader(), device)
        assert time.perf_counter() - started > 0.99
    frame = run.to_frame()
    assert len(frame) == 16 and frame.step_s[8] < 0.5 and frame.overhead_s[8] < 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"model": "baseline"}, "name="), ({"name": 3}, "must be a str"), ({"every": 0}, "positive integer")],
)
def test_invalid_arguments_raise_before_run_starts(arguments, message, runs_directory):
    with pytest.raises((TypeError, ValueError), match=message), wc.watch(**arguments):
        pass
    assert not runs_directory.exists()


def test_log_records_scalars_and_rejects_other_values(device):
    with wc.watch(quiet=True) as run:
        train_new_model()
        with torch.inference_mode():
            run.log({"val/loss": torch.tensor([0.25], device=device)}, accuracy=1)
        run.log(accuracy=float("nan"), step=100)
        with pytest.raises(TypeError, match=r"'many' must be one real number, got Tensor of shape \(2,\)"):
            run.log(many=torch.ones(2))
    rows = run.metric_frame().drop(columns="time").astype(object).fillna("nan").values.tolist()
    assert rows == [[7, "val/loss", 0.25], [7, "accuracy", 1.0], [100, "accuracy", "nan"]]
    with pytest.raises(RuntimeError, match="has ended"):
        run.log(late=1)


def test_hook_wrapped_by_other_library_is_inactive_in_later_watch(monkeypatch):
    scaler, weight = torch.amp.GradScaler("cpu"), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], 0.1)
    monkeypatch.setattr(torch.amp.GradScaler, "step", torch.amp.GradScaler.step)
    with wc.watch(quiet=True):
        installed_hook = torch.amp.GradScaler.step
        torch.amp.GradScaler.step = lambda *args: installed_hook(*args)
    with wc.watch(quiet=True) as run:
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(weight * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    monkeypatch.undo()
    assert run.to_frame().skipped.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("step_by_tick", "interval_s"),
    [([500], 1), ([1, 5, 9, 13, 17], 1), ([500, 1000, 1500, 2000], 2), ([0, 0, 0, 500, 1000], 1)],
)
def test_fast_loop_halves_the_tick_rate_after_its_first_ticks(step_by_tick, interval_s):
    writer = run_writer.RunWriter(None, save=False)
    for step in step_by_tick:
        writer._progress = SimpleNamespace(get_last_step=partial(int, step))
        writer._update_intervals()
    assert writer._flush_thread.interval_s == 2 * writer._sampler._thread.interval_s == interval_s
