"""Loader arrays of which the snapshot has no copy."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest

import wincore_nb as wc
from tests.tune.loops import build_namespace, run_search
from wincore_nb.experiment import snapshot

SOURCE = """
class Samples(torch.utils.data.Dataset):
    def __init__(self): self.rows, self.load_count = {rows}, 0
    def __len__(self): return len(self.rows)
    def __getitem__(self, index):
        row = self.rows[index]
        self.load_count += 1
        {load}
        return torch.as_tensor(row)
net, data = nn.Linear(4, 1), Samples()
opt, batches = torch.optim.SGD(net.parameters(), 0.01), DataLoader(data, 4)
def train(x):
    {step}
    net(x).square().mean().backward(); opt.step(); opt.zero_grad()
"""
TENSOR, ARRAY = "torch.ones(400, 4)", "np.ones((400, 4), 'float32')"


@pytest.fixture(autouse=True)
def lower_copy_limit(monkeypatch):
    monkeypatch.setattr(snapshot, "_MAX_DATA_BYTES", 1000)


def build_loop(rows, load="pass", step="pass"):
    return build_namespace(SOURCE.format(rows=rows, load=load, step=step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "load", "step"),
    [
        (TENSOR, "row /= 2", "pass"),
        (TENSOR, "row.data[0] = 0", "pass"),
        (TENSOR, "torch.neg(row, out=row)", "pass"),
        (TENSOR, "row.numpy()[0] = 0", "pass"),
        (TENSOR, "pass", "data.rows[0] += 1"),
        (ARRAY, "row /= 2", "pass"),
        (ARRAY, "np.random.shuffle(self.rows); row[0] = 0", "pass"),
        (ARRAY, "torch.from_numpy(row).div_(2)", "pass"),
        ("[torch.ones(4) for _ in range(400)]", "row /= 2", "pass"),
        ("[np.ones(4, 'float32') for _ in range(1200)]", "row /= 2", "pass"),
    ],
)
def test_write_is_refused_before_it_changes_data(rows, load, step):
    variables = build_loop(rows, load, step)
    data = variables["data"]
    with pytest.raises(wc.tune.TuneError, match="The write was blocked"):
        run_search(variables, only=[])
    assert (np.asarray(data.rows) == 1).all() and data.load_count == 0
    data.rows[0][0] = 2  # writable again


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "load", "step"),
    [
        (TENSOR, "row = row.clone().div_(2)", "x.mul_(2)"),
        (TENSOR + ".numpy()", "pass", "pass"),
        (ARRAY, "row = torch.from_numpy(row).unsqueeze_(0)", "pass"),
    ],
)
def test_loader_that_only_reads_is_tuned(rows, load, step):
    variables = build_loop(rows, load, step)
    assert run_search(variables, only=["fused"])["fused"].drift.gradient == 0
    assert (variables["data"].rows == 1).all()
    variables["data"].rows[0, 0] = 2


def test_array_in_also_is_restored():
    variables = build_loop(TENSOR, "row /= 2")
    run_search(variables, only=[], also=[variables["data"].rows])
    assert (variables["data"].rows == 1).all()


@pytest.mark.parametrize("rows", [TENSOR, ARRAY])
def test_write_after_first_batches_is_undone(rows):
    variables = build_loop(rows, "if index == 16: row /= 2; counter.write_count += 1")
    variables["counter"] = counter = Mock(write_count=0)
    run_search(variables, only=[])
    assert counter.write_count and (variables["data"].rows == 1).all()


def test_batches_that_step_modifies_through_data_are_unchanged():
    variables = build_loop(TENSOR, step="x.data.mul_(0.5)")
    variables["batches"] = list(variables["batches"])
    expected = copy.deepcopy(variables["batches"])
    run_search(variables, only=[])
    np.testing.assert_array_equal(variables["batches"], expected)


def test_loader_with_workers_is_checked_in_this_process():
    variables = build_loop(TENSOR, "row /= 2")
    exec("batches = DataLoader(data, 4, num_workers=1, persistent_workers=True)", variables)
    with pytest.raises(wc.tune.TuneError, match="The write was blocked"):
        run_search(variables, only=[])
    assert (variables["data"].rows == 1).all() and variables["batches"].num_workers == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [TENSOR, ARRAY])
def test_unedited_loop_is_refused_only_if_it_writes(rows):
    def tune_loop(variables):
        exec("def fit():\n    for x in batches: train(x)", variables)
        return wc.tune_training(variables["fit"], 600, only=["fused"], progress=False)

    assert tune_loop(build_loop(rows))["fused"].speedup
    variables = build_loop(rows, load="row /= 2")
    with pytest.raises(wc.tune.TuneError, match="The write was blocked"):
        tune_loop(variables)
    assert (np.asarray(variables["data"].rows) == 1).all() and variables["data"].load_count == 0
