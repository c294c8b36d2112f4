"""A gradient check that is read after the optimizer's step finds the same origin as one that waits."""

import weakref
from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import wincore_nb as wc
from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_STEP,
    ROOT_LINE,
    Regressor,
    assert_origin,
    create_dataset,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)
from wincore_nb.diagnostics import attach_nan_guards
from wincore_nb.diagnostics.nan_guards import deferred_checks
from wincore_nb.diagnostics.nan_guards.deferred_checks import DeferredCheck, DeferredCheckQueue

GRADIENT_ORIGIN = {
    "code": "module_grad_nan",
    "step": BAD_STEP,
    "module": "decoder.norm",
    "source": ROOT_LINE,
    "dataset_indices": [BAD_INDEX],
}
current_step = 0


@pytest.fixture
def deferred_steps(monkeypatch):
    """Defer every check as if the GPU lagged, and return the index of each step whose check was deferred."""
    indices, add_check = [], DeferredCheckQueue.add_check

    def record_check(queue, step, step_index, optimizer):
        if is_added := add_check(queue, step, step_index, optimizer):
            indices.append(step_index)
        return is_added

    monkeypatch.setattr(deferred_checks, "is_gpu_lagging", lambda gradient, lag_s: True)
    monkeypatch.setattr(DeferredCheck, "has_started", lambda check: False)
    monkeypatch.setattr(DeferredCheckQueue, "add_check", record_check)
    return indices


def iter_batches(device, bad_feature=0.0):
    for features, targets in DataLoader(create_dataset(bad_feature), 8):
        yield features.to(device), targets.to(device)


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
@pytest.mark.parametrize("bad_feature", [None, 0.0, -1.0])
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_training_is_unchanged(options, bad_feature, on_nan, deferred_steps, device):
    def train_model(guard):
        model = Regressor().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **options)
        with wc.watch(guard=guard, on_nan=on_nan, quiet=True) as run:
            for features, targets in iter_batches(device, bad_feature):
                F.mse_loss(model(features), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
        return run, [model.state_dict(), optimizer.state_dict()["state"], torch.rand(4, device=device)]

    (_, expected), (run, actual) = train_model(False), train_model(True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert deferred_steps[:3] == [1, 2, 3]
    if bad_feature is None:
        assert not list_origin_issues(run)
    elif bad_feature == 0:
        assert_origin(run, **GRADIENT_ORIGIN)
    else:
        assert_origin(run, **GRADIENT_ORIGIN | {"code": "module_output_nan"})
    assert (BAD_STEP in deferred_steps) == (bad_feature != -1)  # a loss is checked before the step


def update_by_foreach(model):
    with torch.no_grad():
        torch._foreach_mul_([model.head.bias], nan)


STATE_CHANGES = {
    "eval": nn.Module.eval,
    "freeze": lambda model: model.requires_grad_(False),
    "freeze by attribute": lambda model: [
        setattr(each, "requires_grad", False) for each in model.parameters()
    ],
    "convert": nn.Module.double,
    "load": lambda model: model.load_state_dict({"head.bias": torch.full((2,), nan)}, strict=False),
    "foreach": update_by_foreach,
    "out": lambda model: torch.mul(model.head.bias.data, nan, out=model.head.bias.data),
    "none": lambda model: None,
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_check_is_read_before_loop_changes_model(change, deferred_steps, device):
    model = Regressor().to(device)
    model.decoder.norm = nn.Sequential(model.decoder.norm)  # a call saves no attributes of torch's layers
    model.decoder.norm.register_forward_pre_hook(lambda layer, args: args[0] + (not layer.training))
    optimizer = torch.optim.SGD([model.gain], 1e-4)  # so the other weights are not copied
    with watch_with_guard() as run:
        for step, (features, targets) in enumerate(iter_batches(device)):
            F.mse_loss(model(features), targets).backward()
            optimizer.step()
            model.zero_grad()
            if step == BAD_STEP:
                STATE_CHANGES[change](model)
                break
    assert deferred_steps[-1] == BAD_STEP
    assert_origin(run, **GRADIENT_ORIGIN | {"module": "decoder.norm.0"})


class ScheduledRoot(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 0 + abs(current_step - 3)).sqrt()


def test_replay_reads_global_variables_of_its_own_step(deferred_steps, device):
    global current_step
    model = ScheduledRoot(2, 2, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch_with_guard() as run:
        for step in range(5):
            current_step = step
            model(torch.ones(2, 2, device=device)).sum().backward()
            optimizer.step()
            assert current_step == step
    assert 3 in deferred_steps
    assert_origin(run, code="module_grad_nan", step=3, operator="sqrt")


@pytest.mark.parametrize("gain_index", [0, 1])
def test_two_optimizers_replay_with_weights_from_before_both(gain_index, deferred_steps, device):
    model = Regressor().to(device)
    groups = [[each for each in model.parameters() if each is not model.gain]]
    groups.insert(gain_index, [model.gain])
    optimizers = [torch.optim.SGD(group, 1e-4) for group in groups]
    with watch_with_guard() as run:
        for features, targets in iter_batches(device):
            model.zero_grad()
            penalty = (model.gain.detach() * model.gain).sum()  # the step modifies the detached weight
            (F.mse_loss(model(features), targets) + penalty).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert deferred_steps.count(BAD_STEP) == 2
    assert_origin(run, **GRADIENT_ORIGIN)


@pytest.mark.parametrize("style", ["scaler", "closure", "accumulation"])
def test_loop_styles_are_replayed(style, deferred_steps, device):
    model = Regressor().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(device, 4.0, enabled=style == "scaler")

    def run_backward(features, targets):
        scaler.scale(F.mse_loss(model(features), targets)).backward()

    with watch_with_guard() as run:
        for index, batch in enumerate(iter_batches(device)):
            if style == "closure":
                optimizer.step(partial(run_backward, *batch))
            else:
                run_backward(*batch)
                if style == "accumulation" and index % 2 == 0:
                    continue
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
    step = BAD_STEP // 2 if style == "accumulation" else BAD_STEP
    assert step in deferred_steps
    assert_origin(run, **GRADIENT_ORIGIN | {"step": step})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_check_detects_exactly_the_nonfinite_gradients(dtype, device):
    generator = torch.Generator().manual_seed(0)
    for value in (nan, inf, -inf, -torch.finfo(dtype).max) * 5:
        sizes = torch.randint(1, 200_000, (3,), generator=generator).tolist()
        tensors = [torch.full((size,), torch.finfo(dtype).max, dtype=dtype, device=device) for size in sizes]
        tensors[sizes[0] % 3][sizes[1] % min(sizes)] = value
        check = DeferredCheck(None, 0, tensors, tensors)
        assert (check.maximum.read_nonfinite_value() is None) == (abs(value) < inf)
        originals, copies = zip(*check.list_weight_copies(), strict=True)
        torch.testing.assert_close(copies, originals, rtol=0, atol=0, equal_nan=True)


def test_weights_of_any_layout_and_dtype_are_copied_exactly(device):
    values = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)).to(device)
    weights = [
        values.to(memory_format=torch.channels_last),
        values.half(),
        values.bfloat16().mT,
        values.sum(),
    ]
    for selected in (weights, [values]):
        expected, check = [each.clone() for each in selected], DeferredCheck(None, 0, selected, selected)
        for weight in selected:
            weight.zero_()
        for weight, copy in check.list_weight_copies():
            weight.copy_(copy)
        assert all(map(torch.equal, selected, expected))


def test_weight_copies_are_released_before_next_forward_pass(deferred_steps, monkeypatch, device):
    references, initialize = [], DeferredCheck.__init__

    def record_copies(check, *args):
        initialize(check, *args)
        references.append(weakref.ref(check.flat_copy))

    monkeypatch.setattr(DeferredCheck, "__init__", record_copies)
    model, live_counts = Regressor().to(device), []
    model.head.register_forward_hook(
        lambda *_: live_counts.append(sum(each() is not None for each in references))
    )
    with watch_with_guard():
        train_regressor(model, DataLoader(create_dataset(), 8), device)
    assert references and live_counts == [0] * 8 and all(each() is None for each in references)


@pytest.mark.parametrize("obstacle", ["size", "memory", "sparse"])
def test_check_waits_if_it_cannot_be_deferred(obstacle, deferred_steps, monkeypatch, device):
    def raise_out_of_memory(*args):
        raise torch.OutOfMemoryError

    if obstacle == "size":
        monkeypatch.setattr(deferred_checks, "_get_max_copy_bytes", lambda device: 100)
    elif obstacle == "memory":
        monkeypatch.setattr(DeferredCheck, "__init__", raise_out_of_memory)
    model = Regressor().to(device)
    model.offsets = nn.Embedding(1, 2, sparse=obstacle == "sparse", device=device)
    model.register_forward_hook(lambda _, args, output: output + model.offsets(output.new_zeros(1).long()))
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(0.0), 8), device)
    (issue,) = list_origin_issues(run)
    assert not deferred_steps and (issue.step, issue.data["source"]) == (BAD_STEP, ROOT_LINE)


def test_attached_guard_defers_only_without_on_issue(deferred_steps, device):
    def raise_issue(issue):
        raise FloatingPointError(issue.code)

    model = Regressor().to(device)
    with pytest.raises(FloatingPointError), attach_nan_guards(model, on_issue=raise_issue):
        train_regressor(model, DataLoader(create_dataset(0.0), 8), device)
    assert not deferred_steps and model.gain.isfinite().all()
    with attach_nan_guards(model) as guard:
        train_regressor(model, DataLoader(create_dataset(0.0), 8), device)
    assert BAD_STEP in deferred_steps
    assert [(issue.code, issue.step) for issue in guard.issues] == [("module_grad_nan", BAD_STEP)]


@pytest.mark.gpu
def test_lagging_gpu_defers_check(monkeypatch):
    read_steps, measure_gpu_time_s = [], DeferredCheck.measure_gpu_time_s
    monkeypatch.setattr(
        DeferredCheck,
        "measure_gpu_time_s",
        lambda check: read_steps.append(check.step_index) or measure_gpu_time_s(check),
    )
    model = Regressor().cuda()
    model.gain.register_hook(lambda gradient: torch.cuda._sleep(10**9 // 2))  # GPU clock cycles
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(0.0), 8), "cuda")
    assert BAD_STEP in read_steps
    assert_origin(run, **GRADIENT_ORIGIN)
