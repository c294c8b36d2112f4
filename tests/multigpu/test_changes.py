"""What `%%ddp` returns, compared with running the same cell in-process."""

import array
import ast
import collections
import dataclasses
import io
import itertools
import random
import sys
import threading
import types
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import wincore_nb as wc
from wincore_nb.multigpu.ranks.apply_results import apply_changes
from wincore_nb.multigpu.ranks.cells import collect_cell_variables
from wincore_nb.multigpu.ranks.collect_results import ResultCollector
from wincore_nb.multigpu.ranks.serialization import LauncherSerializer, RankSerializer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 2), nn.BatchNorm1d(2)
        self.center, self.history, self._step_count = torch.zeros(2), [], 0

    def forward(self, x):
        y = self.norm(self.linear(x))
        self.center, self._step_count = 0.5 * self.center + y.detach()[0], self._step_count + 1
        return y - self.center


@dataclasses.dataclass
class Trainer:
    model: nn.Module
    history: list
    best: float | None = None


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


class CopyingState:
    """Pickles a copy of its list, so the rank's list has no original in the notebook."""

    def __init__(self):
        self.items, self.lock = [], threading.Lock()

    def __getstate__(self):
        return {"items": list(self.items)}

    def __setstate__(self, state):
        self.items, self.lock = state["items"], threading.Lock()


Pair = collections.namedtuple("Pair", "first second")


def create_namespace():
    torch.manual_seed(0)
    model, shared, matrix, tensor = Net(), [1.0], np.zeros((3, 2)), torch.zeros(4)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    model(torch.eye(4)).pow(3).sum().backward()  # the cell's first step must see these gradients
    cycle = {"list": shared}
    cycle["self"] = cycle
    return {
        "torch": torch,
        "nn": nn,
        "np": np,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=1),
        "trainer": Trainer(model, shared),
        "meter": Meter(),
        "options": types.SimpleNamespace(best=None, unused=1),
        "copying": CopyingState(),
        "shared": shared,
        "cycle": cycle,
        "pair": Pair([], {}),
        "nested": ([], (set(),)),
        "long_list": [0.0] * 2000,
        "scores": {"best": 1.0},
        "counter": collections.Counter(),
        "groups": collections.defaultdict(list),
        "ordered": collections.OrderedDict(a=1, b=2),
        "window": collections.deque(maxlen=2),
        "matrix": matrix,
        "row": matrix[1],
        "masked": np.ma.masked_array([1.0, 2.0], [False, False]),
        "objects": np.array([shared, None], dtype=object),
        "tensor": tensor,
        "view": tensor[2:],
        "expanded": tensor[:1].expand(3),
        "sparse": torch.eye(2).to_sparse(),
        "frame": pd.DataFrame({"loss": [1.0, 2.0]}),
        "series": pd.Series([1.0, 2.0]),
        "raw": bytearray(2),
        "numbers": array.array("d"),
        "text": io.StringIO(),
        "python_rng": random.Random(0),
        "numpy_rng": np.random.default_rng(0),
        "torch_rng": torch.Generator().manual_seed(0),
        "iterator": iter([1, 2]),
        "count": 0,
    }


STATEMENTS = [
    "model(torch.eye(4) * {n}).pow(3).sum().backward()",
    "scaler.scale(model(torch.eye(4)).pow(3).sum()).backward(); scaler.step(optimizer); scaler.update()",
    "optimizer.step(); scheduler.step()",
    "optimizer.zero_grad()",
    "optimizer.param_groups[0]['lr'] = {n} / 100",
    "model.eval()",
    "model.history.append({n})",
    "model.linear.bias.data.add_({n})",
    "model.linear.weight.data = torch.full((2, 4), {n}.0)",
    "model.norm.bias.requires_grad_(False)",
    "model.register_buffer('extra', torch.ones({n}), persistent=False)",
    "model.head = nn.PReLU({n})",
    "trainer.best = {n}; trainer.history.append({n})",
    "trainer.history = [{n}]",
    "trainer.model.center += {n}",
    "meter.total += {n}",
    "options.best = shared; vars(options).pop('unused', None)",
    "copying.items.append({n})",
    "cycle['self']['list'].append({n})",
    "pair.first.append(shared); pair.second[{n}] = meter",
    "nested[1][0].add({n})",
    "long_list[1500] = {n}",
    "scores['best'] = {n} / 7",
    "counter.update('ab' * {n})",
    "groups[{n}].append(tensor)",
    "ordered.move_to_end(next(iter(ordered)))",
    "window.append({n})",
    "matrix[1, 0] += {n}",
    "row[1] += {n} + matrix.sum()",
    "masked[0] = np.ma.masked; masked[1] = {n}",
    "objects[1] = {n}",
    "tensor += {n}; count += expanded.sum().item()",
    "view.numpy()[0] = {n}",
    "sparse.mul_({n})",
    "frame.loc[len(frame)] = {n}",
    "frame.iloc[0, 0] = {n}; frame['column{n}'] = 0.5",
    "series[0] = {n}",
    "raw.append({n}); numbers.append({n}); text.write('{n}')",
    "count += python_rng.random() + numpy_rng.random() + torch.rand(1, generator=torch_rng).item()",
    "count += next(iterator, 0)",
    "alias = shared; copied = list(shared)",
    "shared = [shared, {n}]",
    "temporary = {n}; del temporary",
]


def describe_value(value, visited):
    """Return comparable data for `value`. A repeated object becomes its index, which checks aliasing."""
    if isinstance(value, int | float | str | bytes | types.NoneType | np.generic):
        return repr(value)
    if isinstance(value, type | types.ModuleType | types.FunctionType | type(threading.Lock())):
        return type(value).__name__
    if isinstance(value, tuple):
        return [describe_value(item, visited) for item in value]
    if id(value) in visited:
        return visited[id(value)][0]
    visited[id(value)] = len(visited), value
    match value:
        case torch.Tensor():
            parts = repr(value.to_dense().tolist()), str(value.dtype), value.requires_grad, value.grad
        case np.ndarray():
            parts = tuple(value) if value.dtype.hasobject else repr(value.tolist())
        case pd.DataFrame() | pd.Series():
            parts = value.to_json()
        case dict():
            parts = tuple(value.items())
        case list() | collections.deque() | bytearray() | array.array():
            parts = tuple(value)
        case set():
            parts = tuple(sorted(value))
        case torch.amp.GradScaler():
            parts = repr(value.state_dict())
        case torch.Generator():
            parts = value.get_state().numpy().tobytes()
        case np.random.Generator():
            parts = repr(value.bit_generator.state)
        case random.Random():
            parts = value.getstate()
        case io.StringIO():
            parts = value.getvalue(), value.tell()
        case Meter():
            parts = value.total
        case _ if hasattr(value, "__dict__"):
            parts = tuple(sorted(vars(value).items()))
        case _:
            parts = tuple(tuple(value.__reduce__()[1][0])[sum(value.__reduce__()[2:]) :])
            return describe_value(parts, visited)
    return type(value).__name__, describe_value(parts, visited)


def describe_namespace(namespace):
    visited = {}
    return {name: describe_value(namespace[name], visited) for name in sorted(namespace) if name[0] != "_"}


def run_without_spawning(source, namespace, directory, shard_count=1):
    """Run the send, snapshot, collect and apply steps of `run_cell`, with a new `__main__` as the rank."""
    launcher_serializer = LauncherSerializer(namespace)
    variables = collect_cell_variables(ast.parse(source), namespace, launcher_serializer)
    launcher_serializer.track_objects(variables.values())
    launcher_serializer.send(variables, directory / "input")
    with mock.patch.dict(sys.modules, __main__=types.ModuleType("__main__")) as modules:
        rank_serializer, rank_namespace = RankSerializer(directory / "input"), vars(modules["__main__"])
        rank_namespace.update(rank_serializer.value)
        collector = ResultCollector(rank_serializer, rank_namespace, True, shard_count)
        exec(source, rank_namespace)
        collector.send_result(directory / "output")
    rank_result = launcher_serializer.receive(directory / "output")
    updated, assigned = apply_changes(rank_result, namespace, launcher_serializer)
    return types.SimpleNamespace(updated=updated, returned=assigned, not_returned=rank_result.not_returned)


def assert_matches_in_process(source, run):
    expected, actual = create_namespace(), create_namespace()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        exec(source, expected)
        result = run(source, actual)
    assert result.not_returned == {}
    assert describe_namespace(actual) == describe_namespace(expected)


@pytest.mark.slow
@pytest.mark.parametrize("statement", STATEMENTS)
def test_each_statement_matches_in_process(statement, tmp_path):
    assert_matches_in_process(statement.format(n=3), lambda *cell: run_without_spawning(*cell, tmp_path))


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), st.integers(1, 9)), min_size=2, max_size=12))
def test_random_cell_matches_in_process(tmp_path, statements):
    source = "\n".join(statement.format(n=n) for statement, n in statements)
    assert_matches_in_process(source, lambda *cell: run_without_spawning(*cell, tmp_path))


@pytest.mark.slow
def test_two_ranks_match_in_process(capsys):
    source = "\n".join(
        statement.format(n=n) for statement, n in zip(STATEMENTS * 2, itertools.cycle([2, 3, 5]))
    )
    assert_matches_in_process(source, lambda *cell: wc.multigpu.run_cell(*cell, 2, cpu=True))
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.slow
def test_reading_reports_no_change(tmp_path):
    namespace = create_namespace()
    source = "\n".join(f"repr({name})" for name in namespace)
    result = run_without_spawning(source, namespace, tmp_path)
    assert (result.updated, result.returned, result.not_returned) == ([], [], {})


def test_unpicklable_change_is_listed_and_others_are_applied(tmp_path):
    namespace = create_namespace()
    source = (
        "trainer.rows = (n for n in [1]); trainer.best = 2; cycle['list'].append(trainer.rows); del count"
    )
    result = run_without_spawning(source, namespace, tmp_path)
    assert sorted(result.not_returned) == ["cycle['list']", "trainer.rows"]
    assert namespace["trainer"].best == 2 and namespace["shared"] == [1.0] and "count" not in namespace


def test_value_that_notebook_cannot_load_is_listed_and_others_are_applied(tmp_path):
    namespace = create_namespace()
    source = """
import sys, types
plugin = sys.modules["rank_only_plugin"] = types.ModuleType("rank_only_plugin")
plugin.__file__ = "rank_only_plugin.py"
exec("class Metric: pass", vars(plugin))
class StepError(Exception):
    def __init__(self, step, loss):
        super().__init__(step)
metric = plugin.Metric()
metric.value = 1
errors, trainer.metric, trainer.best, count = [StepError(1, 2)], metric, 2, 5
tensor += 1
"""
    result = run_without_spawning(source, namespace, tmp_path)
    assert sorted(result.not_returned) == ["errors", "metric", "plugin", "trainer.metric"]
    assert "rank_only_plugin" in result.not_returned["trainer.metric"]
    assert (namespace["trainer"].best, namespace["count"], namespace["tensor"].sum()) == (2, 5, 4)


def test_frame_update_does_not_change_its_lazy_copy(tmp_path):
    namespace = create_namespace()
    frame, lazy_copy = namespace["frame"], namespace["frame"].reset_index(drop=True)
    run_without_spawning("frame.iloc[0, 0] = 9.0", namespace, tmp_path)
    assert (frame.iloc[0, 0], lazy_copy.iloc[0, 0]) == (9.0, 1.0)


def test_conflicting_writes_to_overlapping_arrays_are_listed(tmp_path):
    base = np.zeros(4)
    result = run_without_spawning("a[1] = 1; b[1] = 2", {"a": base[:3], "b": base[1:]}, tmp_path)
    assert list(result.not_returned) == ["a"]


def test_change_to_imported_user_module_is_listed(tmp_path, monkeypatch):
    (tmp_path / "run_settings.py").write_text("best = None\nlosses = []\n")
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"run_settings": __import__("run_settings")}
    result = run_without_spawning("run_settings.best = 1; run_settings.losses.append(1)", namespace, tmp_path)
    assert sorted(result.not_returned) == ["run_settings.best", "run_settings.losses"]


def test_lazy_parametrized_and_recurrent_modules_return(tmp_path):
    model = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 3), nn.LSTM(3, 2))
    namespace = {"model": model, "torch": torch}
    source = """
torch.nn.utils.parametrizations.weight_norm(model[1])
model(torch.ones(1, 4))
expected = model.double()(torch.ones(1, 4).double())[0]
"""
    assert run_without_spawning(source, namespace, tmp_path).not_returned == {}
    assert type(model[0]) is nn.Linear
    assert torch.equal(model(torch.ones(1, 4).double())[0], namespace["expected"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prefix", ["", "optimizer = torch.optim.SGD(model.parameters()); "])
def test_scheduler_created_in_cell_does_not_warn_in_notebook(prefix, tmp_path):
    model = nn.Linear(1, 1)
    namespace = {"torch": torch, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    source = prefix + "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)"
    assert run_without_spawning(source, namespace, tmp_path).not_returned == {}
    namespace["optimizer"].step()
    namespace["scheduler"].step()
    assert namespace["optimizer"].param_groups[0]["lr"] == 5e-4


@pytest.mark.gpu
def test_new_tensors_return_to_their_owners_device():
    model = Net().cuda()
    model.center = model.center.cuda()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(growth_interval=1)
    namespace = {"torch": torch, "model": model, "optimizer": optimizer, "scaler": scaler}
    step = """
optimizer.zero_grad()
scaler.scale(model(torch.eye(4, device="cuda")).pow(3).mean()).backward()
scaler.step(optimizer); scaler.update()
"""
    result = wc.multigpu.run_cell(step + "model.head = torch.nn.PReLU().to(device)", namespace, 1)
    assert result.not_returned == {} and model._step_count == 1 and scaler.get_scale() != 2**16
    tensors = model.center, model.head.weight, model.linear.weight.grad, model.norm.running_mean
    assert all(tensor.is_cuda for tensor in tensors)
    assert all(state["exp_avg"].is_cuda for state in optimizer.state.values())
    exec(step, namespace)
    assert model._step_count == 2
