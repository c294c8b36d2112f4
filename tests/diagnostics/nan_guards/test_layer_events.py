"""The guard receives no event from a large model's layers, and still observes every outermost call."""

import sys
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    ROOT_LINE,
    Regressor,
    assert_origin,
    create_dataset,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)
from wincore_nb.diagnostics.nan_guards import layer_events, loop_listeners
from wincore_nb.diagnostics.probes.call_observer import MODULE_CALL_CODE


def create_deep_model(*extra_layers):
    blocks = [nn.Sequential(nn.Tanh(), nn.Identity()) for _ in range(4)]
    return nn.Sequential(Regressor(), *blocks, *extra_layers)


def create_late_nan_batches():
    """Yield batches whose first negative feature comes after the watch's first, inspected steps."""
    for dataset in (*[create_dataset()] * 3, create_dataset(-1)):
        yield from DataLoader(dataset, 8)


def test_layers_emit_no_events_after_inspected_steps(monkeypatch):
    started_modules, on_module_start = [], loop_listeners._on_module_start

    def record_start(frame):
        started_modules.append(frame.f_locals["self"])
        on_module_start(frame)

    monkeypatch.setattr(loop_listeners, "_on_module_start", record_start)
    model = create_deep_model()
    with watch_with_guard() as run:
        train_regressor(model, create_late_nan_batches())
    assert started_modules.count(model) == 32 and started_modules.count(model[0].head) <= 17
    assert_origin(run, module="0.decoder.norm", source=ROOT_LINE, dataset_indices=[BAD_INDEX])
    assert not any(sys.monitoring.get_local_events(tool_id, MODULE_CALL_CODE) for tool_id in (3, 4))


@pytest.mark.parametrize("variant", ["hooks", "partial", "exception"])
def test_call_ends_however_forward_is_run(variant):
    model = create_deep_model()
    if variant == "hooks":
        model.register_forward_hook(lambda module, args, output: F.softplus(output))
    elif variant == "partial":
        model.forward = partial(model.forward)

    def call_model(features):
        if variant == "exception":
            with pytest.raises(RuntimeError):
                model(features[:, :3])
        return model(features)

    with watch_with_guard() as run:
        train_regressor(model, create_late_nan_batches(), call_model=call_model)
    assert_origin(run, step=24 + BAD_INDEX // 8, source=ROOT_LINE, dataset_indices=[BAD_INDEX])


def test_missed_return_of_forward_falls_back_to_live_hooks(monkeypatch):
    monkeypatch.setattr(layer_events, "_find_forward_code", lambda module: create_deep_model.__code__)
    with watch_with_guard() as run:
        train_regressor(create_deep_model(), create_late_nan_batches())
    assert [issue.step for issue in list_origin_issues(run)] == [24 + BAD_INDEX // 8]
    assert any("live hooks" in note for note in run.notes)


def test_other_thread_is_guarded_during_model_call():
    def train_other_model():
        train_regressor(other_model, DataLoader(create_dataset(-1), 8))

    class ThreadStarter(nn.Module):
        call_count = 0

        def forward(self, x):
            self.call_count += 1
            if self.call_count == 20:
                (thread := threading.Thread(target=train_other_model)).start()
                thread.join()
            return x

    model, other_model = create_deep_model(ThreadStarter()), create_deep_model()
    with watch_with_guard() as run:
        train_regressor(model, [(torch.ones(8, 6), torch.ones(8, 2))] * 24)
    assert_origin(run, source=ROOT_LINE, dataset_indices=[BAD_INDEX])
