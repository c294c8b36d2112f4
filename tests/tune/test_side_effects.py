"""A search changes no file, and its code changes no training data."""

import multiprocessing
from pathlib import Path

import pytest
import torch

import wincore_nb as wc
from tests.experiment.test_write_guard import read_tree
from tests.tune.loops import CONVOLUTIONS, build_namespace, run_search, train_epoch
from tests.tune.test_search import PLAIN
from wincore_nb import hardware
from wincore_nb._torch import private_api
from wincore_nb.memory.loader_timing import LoadTimer
from wincore_nb.tune import timing_blocks
from wincore_nb.tune.changes import find_devices
from wincore_nb.tune.global_reads import find_global_reads
from wincore_nb.tune.tradeoff_candidates import limit_dropped_samples

SAVING = """
log, predictions = open("open.csv", "a"), np.memmap("predictions", "float32", "w+", shape=1)
def save(loss):
    np.save("weights.npy", net[0].weight.detach().numpy())
    torch.save(net.state_dict(), "last.pt")
    with open("log.csv", "a") as file:
        file.write(f"{loss}\\n")
    print(loss, file=log, flush=True)
    predictions[0] = loss
"""


@pytest.mark.slow
def test_trials_leave_the_files_of_the_step_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = build_namespace(
        PLAIN.replace("    return loss", "    save(loss.item()); return loss") + SAVING
    )
    train_epoch(variables)
    expected = {path: content for path, (content, _) in read_tree().items()}
    assert run_search(variables, only=["fused"])["fused"].outcome == "kept"
    variables["log"].close()
    assert {path: content for path, (content, _) in read_tree().items()} == expected


def test_notebook_open_is_redirected(shell, tmp_path):
    shell.user_ns.update(path=tmp_path / "log.csv", **build_namespace(""))
    source = PLAIN.replace("    return loss", "    with open(path, 'a') as file: file.write('row')")
    shell.run_cell(source + "%tune train net batches --only graphs --budget 600").raise_error()
    assert not (tmp_path / "log.csv").exists()


@pytest.mark.slow
def test_step_that_uses_checkpointer_is_rejected(tmp_path):
    variables = build_namespace(PLAIN + "train = lambda batch: saver.save(1, net=net)")
    expect_error = pytest.raises(wc.tune.TuneError, match=r"Checkpointer\.save")
    with wc.io.Checkpointer(tmp_path) as variables["saver"], expect_error:
        run_search(variables)
    assert not list(Path(tmp_path).glob("*.pt"))


CURRICULUM = """
class Curriculum(torch.utils.data.Dataset):
    epoch = calls = 0
    def __len__(self): return 32
    def __getitem__(self, index):
        load(self)
        return torch.full((8,), float(self.epoch)), 0
def load(dataset): advance_clock(40)
batches = DataLoader(data := Curriculum(), 4)
wc.tune.fuse(opt)
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="spawning is slow")
def test_io_bound_loader_gets_more_workers_than_cores_and_sees_each_epoch(monkeypatch):
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(hardware, "get_start_method", lambda: "fork")
    monkeypatch.setattr(hardware, "get_ram_bytes", lambda: (0, 2**36))
    monkeypatch.setattr(LoadTimer, "cpu_fraction", 0.02)  # the measurement depends on the machine's load
    time_loading = timing_blocks.BlockTimer.time_loop

    def add_storage_wait(timer, run_step, run_sample_step, loader):
        timing = time_loading(timer, run_step, run_sample_step, loader)
        return timing.from_samples([timing.median_s + 8 / max(1, loader.num_workers)] * 3)

    # The tests' clock does not advance for a worker's loading.
    monkeypatch.setattr(timing_blocks.BlockTimer, "time_loop", add_storage_wait)
    variables = build_namespace(PLAIN + CURRICULUM)
    report = run_search(variables, only=["workers"])
    assert "num_workers=8, persistent_workers=True" in report.code
    exec(report.code, variables)
    for variables["data"].epoch in range(3):
        assert {x.unique().item() for x, _ in variables["batches"]} == {variables["data"].epoch}
    variables.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "expected_reason"),
    [
        ("def load(dataset): dataset.calls += 1", "loading may modify the dataset"),
        (
            "def advance_clock(milliseconds): data.epoch += 1\ndef load(dataset): pass",
            "step modifies the dataset",
        ),
        (
            "noise, collate = random.Random(), batches.collate_fn\n"
            "batches.collate_fn = lambda samples: collate(noise.sample(samples, 4))",
            "own random generator",
        ),
    ],
)
def test_workers_are_not_tried_for_a_stateful_dataset(edit, expected_reason):
    source = PLAIN + CURRICULUM + "def load(dataset): pass\n" + edit
    assert expected_reason in run_search(build_namespace(source), only=["workers"])["workers"].reason


@pytest.mark.slow
def test_workers_that_miss_a_module_setting_are_rejected(tmp_path, monkeypatch):
    module_source = (
        "CONFIG = {'scale': 1}\ndef scale_batch(batch): return CONFIG['scale'] * batch[0], batch[1]"
    )
    (tmp_path / "batch_scaling.py").write_text(module_source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(hardware, "get_start_method", lambda: "spawn")
    monkeypatch.setattr(LoadTimer, "cpu_fraction", 1.0)
    source = """
import batch_scaling, threading
batch_scaling.CONFIG = {"scale": 2, "lock": threading.Lock()}  # make_loader cannot copy a lock to workers
collate = batches.collate_fn
batches.collate_fn = lambda samples: advance_clock(40) and batch_scaling.scale_batch(collate(samples))
"""
    report = run_search(build_namespace(PLAIN + source), only=["workers"])
    assert report["workers"].outcome == "wrong" and not report.code


ANNEALED = """
temperature, config = 1.0, {"gain": 1.0}
def scale(x): return x * config["gain"] / temperature
class Annealed(nn.Linear):
    offset = 0.0
    def shift(self, x): return x + self.offset
    def forward(self, x): return scale(self.shift(super().forward(x)))
net, x = Annealed(2, 2).to(device), torch.ones(2, device=device)
"""


def test_globals_that_a_forward_reads_are_found():
    reads = find_global_reads(build_namespace(ANNEALED)["net"])
    assert {name for namespace, name in reads if namespace[name] in (0, 1)} == {
        "temperature",
        "gain",
        "offset",
    }


@pytest.mark.gpu
@pytest.mark.parametrize("edit", ["temperature = 2.0", "config['gain'] = 2.0", "Annealed.offset = 1.0"])
def test_graph_is_captured_again_when_a_global_changes(edit):
    variables = build_namespace(
        ANNEALED + "net.forward = wc.tune.graphed(net); net(x).sum().backward()\n" + edit, "cuda"
    )
    net, x = variables["net"], variables["x"]
    for _ in range(4):
        (actual := net(x)).sum().backward()
        torch.testing.assert_close(actual, type(net).forward(net, x))
    assert net.forward.replays == 3


def test_larger_batch_drops_no_more_samples():
    assert limit_dropped_samples(600, 8, 1003) == 501
    assert limit_dropped_samples(600, 8, None) == 8


def test_timing_synchronizes_every_device_after_the_last_call(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append(device.index))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(private_api, "has_primary_context", lambda index: index in (1, 2), raising=False)
    timer = timing_blocks.BlockTimer(torch.device("cuda:2"), calls_per_update=1, duration_s=0.01)
    timer.time_step(lambda: events.append("step"))
    assert set(events) == {1, 2, "step"} and events[-3:] == ["step", 2, 1]


@pytest.mark.gpu
def test_model_with_a_cpu_embedding_is_tuned_on_its_gpu():
    source = CONVOLUTIONS + "net.register_parameter('table', nn.Parameter(torch.ones(2)))"
    source += "; average['table'] = torch.ones(2)"
    variables = build_namespace(source, "cuda")
    assert find_devices(variables["net"]) == [torch.device("cuda", torch.cuda.current_device())]
    assert run_search(variables, only=[]).device == torch.cuda.get_device_name()


@pytest.mark.gpu
def test_backward_hook_on_a_gpu_cannot_write(tmp_path):
    variables = build_namespace(
        CONVOLUTIONS + "net[0].weight.register_hook(lambda _: np.save(path, 1))", "cuda"
    )
    variables["path"] = tmp_path / "gradient.npy"
    run_search(variables, only=[])
    assert not variables["path"].exists()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_split_model_is_timed_on_both_gpus_and_is_not_graphed():
    source = CONVOLUTIONS.replace("y.to(device)", "y.to('cuda:0')").replace(
        "net.to(device)",
        "net.to(device); net[-1].to('cuda:0')\n"
        "net[-1].register_forward_pre_hook(lambda _, args: args[0].to('cuda:0'))",
    )
    report = run_search(build_namespace(source, "cuda:1"), only=["graphs", "fused"])
    assert " + " in report.device and "several devices" in report["graphs"].reason and report["fused"].speedup
