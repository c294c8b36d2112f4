"""NaN guards report the origin of each injected fault, and `on_nan` skips its step."""

import contextlib
import copy
import io
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wincore_nb as wc
from tests.training import compute_loss, create_loader, create_mlp, train_model
from wincore_nb.diagnostics import attach_nan_guards
from wincore_nb.diagnostics.nan_guards.finite_checks import DeferredMaximum

pytestmark = pytest.mark.filterwarnings("error:The NaN guards")


@dataclass
class Output:
    parts: dict


class CustomLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = lambda x: x * 1

    def forward(self, x):
        return Output({"nested": [self.function(x)]})


class Net(nn.Module):
    """In-place operations, a shared layer, a residual, a dataclass and its own forward code."""

    def __init__(self, checkpointed=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
        self.shared, self.odd, self.head = nn.Linear(8, 8), CustomLayer(), nn.Linear(8, 4)
        self.own, self.checkpointed = (lambda x: x), checkpointed

    def run_middle_layers(self, x):
        y = self.shared(self.shared(x))
        y += x
        return self.odd(y).parts["nested"][0]

    def forward(self, x):
        x = self.stem(x)
        x = (
            self.run_middle_layers(x)
            if self.checkpointed is None
            else checkpoint(self.run_middle_layers, x, use_reentrant=self.checkpointed)
        )
        return self.head(self.own(x))


def inject_nan_gradient(x):
    return x + (x - x.detach()).abs().sqrt()


def inject_fault(fault, net, x):
    if fault == "input":
        x[5, 2] = torch.nan
    elif fault == "infinite input":
        x[5, 2] = torch.inf
    elif fault == "parameter":
        net.shared.weight.data[0, 0] = torch.nan
    elif fault in ("forward", "backward"):
        net.odd.function = (lambda x: (x - 1e3).log()) if fault == "forward" else inject_nan_gradient
    elif fault in ("own forward", "own backward"):
        net.own = (lambda x: (x - 1e3).log()) if fault == "own forward" else inject_nan_gradient


CAUSES = {
    "input": ("input_nan", "<input>"),
    "infinite input": ("input_nan", "<input>"),
    "parameter": ("parameter_nan", "shared"),
    "forward": ("module_output_nan", "odd"),
    "backward": ("module_grad_nan", "odd"),
    "own forward": ("module_output_nan", ""),
    "own backward": ("module_grad_nan", ""),
    "loss gradient": ("module_grad_nan", "<loss>"),
}


def train_with_fault(net, fault, device, model=None, autocast=False):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for step, (x, y) in enumerate(create_loader()):
        if step == 3:
            inject_fault(fault, net, x)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = (net if model is None else model)(x.to(device))
            loss = F.cross_entropy(
                inject_nan_gradient(logits) if (fault, step) == ("loss gradient", 3) else logits, y.to(device)
            )
        (loss * torch.nan if (fault, step) == ("loss", 3) else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def list_causes(issues):
    return [(issue.step, issue.code, issue.data["module"]) for issue in issues if "module" in issue.data]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["plain", "autocast", "checkpoint", "watch"])
@pytest.mark.parametrize("fault", CAUSES)
def test_guard_reports_origin_once(fault, setting, device):
    net = Net(False if setting == "checkpoint" else None).to(device)
    with wc.watch(guard=True, quiet=True) if setting == "watch" else attach_nan_guards(net) as guard:
        train_with_fault(net, fault, device, autocast=setting == "autocast")
    assert list_causes(guard.issues) == [(3, *CAUSES[fault])]
    if "input" in fault:
        assert [issue.data["samples"] for issue in guard.issues if issue.code == "input_nan"] == [[5]]
    if setting == "watch":
        assert [issue.code for issue in guard.status().worst_first() if issue.severity != "info"] == [
            CAUSES[fault][0]
        ]
        assert guard.notes == [] and wc.load_run(guard.path).issues == guard.issues
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())


@pytest.mark.parametrize("index", [0, 255, 256, 599])
def test_guard_identifies_parameter_in_deep_model(index, device):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(600))).to(device)
    model[index].bias.data[3] = torch.nan
    with attach_nan_guards(model) as guard:
        model(torch.ones(4, 2, device=device).T)
    assert [issue.data["parameter"] for issue in guard.issues] == [f"{index}.bias"]


@pytest.mark.gpu
def test_guard_synchronizes_once_per_step_and_allows_graph_capture():
    net, x, side = Net().cuda(), torch.randn(8, 8, device="cuda"), torch.cuda.Stream()
    graph, optimizer = torch.cuda.CUDAGraph(), torch.optim.SGD(net.parameters(), 1e-4)
    torch.cuda.synchronize()
    # With `on_issue`, no check is deferred, however busy the GPU is.
    with attach_nan_guards(net, on_issue=print) as guard, torch.cuda.stream(side):
        optimizer.step()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                for _ in range(3):
                    net(x).sum().backward()
                    net(x).sum().backward()
                    optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) == 3
        with torch.cuda.graph(graph, stream=side):
            result = net(x)
        graph.replay()
        assert torch.equal(result, net(x)) and guard.issues == []
        net(x * torch.nan)
    assert list_causes(guard.issues) == [(4, "input_nan", "<input>")]


def test_guard_reports_loss_function_when_model_is_finite(device):
    with wc.watch(guard=True, quiet=True) as run:
        train_with_fault(Net().to(device), "loss", device)
    assert list_causes(run.issues) == [(3, "module_output_nan", "<loss>")]


@pytest.mark.parametrize("fault", ["input", "forward", "backward"])
def test_guard_supports_data_parallel(fault, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("DataParallel would move it to the GPU")
    net = Net().to(device)
    model = nn.DataParallel(net, [0, 0] if device == "cuda" else None)
    with attach_nan_guards(model) as guard:
        train_with_fault(net, fault, device, model)
    assert list_causes(guard.issues) == [(3, *CAUSES[fault])]


def test_guard_supports_reentrant_checkpointing(device):
    net = Net(True).to(device)
    with attach_nan_guards(net) as guard:
        train_with_fault(net, "forward", device)
    assert list_causes(guard.issues) == [(3, "module_output_nan", "odd")]


def test_guard_leaves_healthy_training_unchanged(device):
    bare, guarded = Net().to(device), Net().to(device)
    train_with_fault(bare, None, device)
    with attach_nan_guards(guarded) as guard:
        train_with_fault(guarded, None, device)
    assert guard.issues == [] and all(
        map(torch.equal, bare.state_dict().values(), guarded.state_dict().values())
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_guard_reports_float16_overflow(device, mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8)).to(device)
    nn.init.constant_(model[2].weight, -6e4)
    with attach_nan_guards(model) as guard, torch.autocast(device, torch.float16), mode():
        model(torch.full((2, 8), 100.0, device=device))
    (issue,) = guard.issues
    assert issue.data["module"] == "2" and "float16 overflow" in issue.message


def test_guard_ignores_masks_and_rearms(device):
    class Masked(nn.Module):
        def forward(self, x, mask):
            return x + mask

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.masked, self.softmax = Masked(), nn.Softmax(-1)

        def forward(self, x, mask):
            return self.softmax(self.masked(x, mask))

    model, x = Attention(), torch.ones(4, 4, device=device)
    causal, counts = nn.Transformer.generate_square_subsequent_mask(4, device), []
    with attach_nan_guards(model) as guard:
        for mask in (causal, causal - torch.inf, causal - torch.inf, causal, causal - torch.inf):
            model(x, mask=mask)
            counts.append(len(guard.issues))
    assert counts == [0, 1, 1, 1, 2] and {issue.data["module"] for issue in guard.issues} == {"softmax"}


def test_nan_running_statistics_are_reported_only_in_eval_mode(device, monkeypatch):
    monkeypatch.setattr(DeferredMaximum, "is_ready", lambda maximum: False)  # as on a busy GPU
    net, x = Net().to(device), torch.randn(8, 8, device=device)
    net(x * torch.nan)
    with attach_nan_guards(net) as guard:
        inject_fault("forward", net, x)
        net(x)
        net.odd.function = torch.clone
        net(x)
        net.eval()(x)
    assert list_causes(guard.issues) == [(0, "module_output_nan", "odd"), (0, "parameter_nan", "stem.1")]


def test_copies_have_no_guard_and_callback_errors_propagate():
    def raise_error(issue):
        raise FloatingPointError(issue.message)

    model, file = create_mlp(), io.BytesIO()
    with attach_nan_guards(model, raise_error):
        torch.save(model, file)
        copy.deepcopy(model)(torch.full((1, 8), torch.nan))
        with pytest.raises(FloatingPointError, match="input 0"):
            model(torch.full((1, 8), torch.nan))
    assert b"wincore" not in file.getvalue()


def test_guard_names_layer_inside_compiled_model(device):
    torch._dynamo.reset()
    net = Net().to(device)
    net.odd.function = lambda x: (x - 1e3).log()
    with wc.watch(guard=True, quiet=True) as run:
        train_with_fault(net, None, device, torch.compile(net, backend="aot_eager", fullgraph=True))
    assert list_causes(run.issues) == [(0, "module_output_nan", "odd")] and run.issues[0].data["compiled"]


def train_with_scaler(model, device, bad_step=None, **options):
    optimizer = torch.optim.Adam(model.parameters(), **options)
    scaler = torch.amp.GradScaler(device, 2.0**20)
    for step, (x, y) in enumerate(create_loader(128)):
        with torch.autocast(device, torch.float16):
            loss = compute_loss(model, (x * torch.nan if step == bad_step else x, y), device)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_scaler_overflow_is_ignored_but_nan_is_reported(device, options):
    with wc.watch(guard=True, on_nan="stop", quiet=True) as run:
        train_with_scaler(Net().to(device), device, **options)
    assert (
        run.to_frame().skipped[0]
        and run.state == "finished"
        and list_causes(run.issues) == []
        and run.bad_batch is None
    )
    net = Net().to(device)
    with wc.watch(on_nan="stop", quiet=True) as run, attach_nan_guards(net) as guard:
        train_with_scaler(net, device, bad_step=10, **options)
    assert (run.state, len(run.to_frame()), list_causes(guard.issues)) == (
        "stopped",
        11,
        [(10, "input_nan", "<input>")],
    )
    assert all(value.isfinite().all() for value in net.state_dict().values()) and run.notes == []


def train_and_get_state(batches, device, kind):
    net = Net().to(device)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, fused=kind == "fused")
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            compute_loss(net, batch, device).backward()

        optimizer.step(closure) if kind == "closure" else (closure(), optimizer.step())
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return [value.tolist() for value in (*net.state_dict().values(), *moments)]


@pytest.mark.parametrize("kind", ["plain", "fused", "closure"])
@pytest.mark.parametrize(("on_nan", "bad_step"), [("skip", 0), ("skip", 3), ("stop", 3)])
def test_skipped_step_leaves_model_and_optimizer_state_unchanged(on_nan, bad_step, kind, device):
    batches = create_loader()
    good = [batch for i, batch in enumerate(batches) if i < bad_step or (i > bad_step and on_nan == "skip")]
    batches.dataset.tensors[0][8 * bad_step + 1] = torch.nan

    def iterate_until_stopped():
        with contextlib.suppress(wc.diagnostics.StopTraining):
            yield from batches

    with wc.watch(on_nan=on_nan, quiet=True) as run:
        state = train_and_get_state(iterate_until_stopped(), device, kind)
    assert state == train_and_get_state(good, device, kind) and run.notes == []
    frame = run.to_frame()
    assert frame.step[frame.skipped].tolist() == [bad_step]
    x, y = run.bad_batch
    assert x[1].isnan().all() and torch.equal(y, batches.dataset.tensors[1][8 * bad_step :][:8])


def test_nan_gradient_skips_both_optimizers_of_one_pass():
    model = create_mlp()
    optimizers = [torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 3)]
    before, (x, _) = copy.deepcopy(model.state_dict()), next(iter(create_loader()))
    with wc.watch(on_nan="skip", quiet=True) as run:
        inject_nan_gradient(model(x)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        assert all(map(torch.equal, before.values(), model.state_dict().values()))
        train_model(model, optimizers[0], create_loader(8))
    assert run.to_frame().skipped.tolist() == [True, True, False] and torch.equal(run.bad_batch[0][0], x)
    assert [issue.code for issue in run.status().worst_first()] == ["grad_nan_or_inf"]
