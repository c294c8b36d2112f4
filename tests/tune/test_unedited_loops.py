"""`tune_training` measures loops as people write them, restores them, and prints code that fits into them."""

import multiprocessing
import sys
import textwrap
from dataclasses import replace

import pytest
import torch

import wincore_nb as wc
from tests.tune.cells import DEFINITIONS, INLINE, create_cell, paste_code, propose_only, tune_cell
from tests.tune.loops import IMPORTS, build_namespace, compute_fingerprint
from wincore_nb import hardware
from wincore_nb.cli.main import main
from wincore_nb.tune import candidates
from wincore_nb.tune.recipe import RecipeChange
from wincore_nb.tune.recipe_injection import inject_sections

pytestmark = pytest.mark.slow
BUILT_IN_FUNCTION = """
def fit(epoch_count):
    network = create_model()
    adam = torch.optim.Adam(network.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.01, total_steps=3 * epoch_count)
    for epoch in range(epoch_count):
        for index, (x, y) in enumerate(DataLoader(data, 5)):
            F.cross_entropy(network(x), y).backward()
            if index % 4 == 3 or index == 9:
                adam.step()
                schedule.step()
                adam.zero_grad()
                spend_time(adam)
    losses.append(adam.defaults["fused"])

fit(2)
"""
SHORT_WITHOUT_LOADER = """
network = create_model()
adam = torch.optim.Adam(network.parameters(), 0.01)
advance_clock(500)
for start in range(0, 20, 4):
    adam.zero_grad()
    F.cross_entropy(network(X[start : start + 4]), Y[start : start + 4]).backward()
    adam.step()
    spend_time(adam)
"""
LOCAL_WARMUP = """
def fit():
    for index, (x, y) in enumerate(batches):
        opt.param_groups[0]["lr"] = 1e-4 * 3**index
        F.cross_entropy(net(x), y).backward()
        opt.step()
        opt.zero_grad()
        spend_time(opt)
        if index == 9:
            break

fit()
"""
SCALER_AND_TABLE = """
scaler, table = torch.amp.GradScaler("cpu"), np.zeros(len(batches))
for index, (x, y) in enumerate(batches):
    scaler.scale(loss := F.cross_entropy(net(x), y)).backward()
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
    spend_time(opt)
    table[index] = loss.item()
"""
MUTATES_BATCH = INLINE.replace("        loss =", "        x.mul_(3)\n        loss =")
TWO_LOADERS = """
for (x, y), (noise,) in zip(batches, DataLoader(TensorDataset(torch.randn(48, 4)), 4)):
    F.cross_entropy(net(x + noise), y).backward()
    opt.step()
    opt.zero_grad()
    spend_time(opt)
"""
IN_CLASS = """
class Learner:
    def set_up(self):
        self.network = create_model()
        self.adam = torch.optim.Adam(self.network.parameters(), 0.01)

    def fit(self):
        self.set_up()
        for epoch in range(2):
            self.train_epoch()

    def train_epoch(self):
        for x, y in batches:
            F.cross_entropy(self.network(x), y).backward()
            self.adam.step()
            self.adam.zero_grad()
            spend_time(self.adam)

learner = Learner()
learner.fit()
"""


@pytest.mark.parametrize(
    ("source", "optimizer_name", "position"),
    [
        (INLINE, "opt", "line 2 of the cell, `for epoch in range(2):`"),
        (BUILT_IN_FUNCTION, "adam", "line 6 of its cell, in fit(), `for epoch in range(epoch_count):`"),
        (SHORT_WITHOUT_LOADER, "adam", "line 5 of the cell"),
        (LOCAL_WARMUP, "opt", "line 3 of its cell, in fit()"),
        (SCALER_AND_TABLE, "opt", "line 3 of the cell"),
        (MUTATES_BATCH, "opt", "line 2 of the cell"),
        (TWO_LOADERS, "opt", "line 2 of the cell"),
        (IN_CLASS, "self.adam", "line 9 of its cell, in fit()"),
    ],
    ids=["inline", "function", "short", "warmup", "scaler", "mutation", "two_loaders", "class"],
)
def test_loop_is_measured_restored_and_accepts_the_code(source, optimizer_name, position):
    variables = build_namespace(DEFINITIONS)
    before = compute_fingerprint(variables)
    report = tune_cell(source, variables)
    assert compute_fingerprint(variables) == before
    assert report["fused"].outcome == "kept", report["fused"].reason
    assert report["fused"].drift.loss == 0 and report["fused"].drift.update < 1e-3
    assert report.before_s == pytest.approx(0.04, abs=0.015) and report.after_s < 0.025
    assert position in report.code and report.code.endswith(f"wc.tune.fuse({optimizer_name})")
    create_cell(paste_code(source, report), variables)()


RESUMABLE = """
import os
os.makedirs("run/logs")
for index in range(torch.load("run/last.pt") if os.path.exists("run/last.pt") else 0, 8):
    net(X).sum().backward()
    opt.step()
    spend_time(opt)
    if index % 4 == 3:
        torch.save(index + 1, "run/last.pt")
"""


def test_restarted_loop_sees_no_checkpoint_of_a_trial_and_creates_its_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = tune_cell(RESUMABLE, build_namespace(DEFINITIONS))
    assert report["fused"].outcome == "kept" and not list(tmp_path.iterdir())


def test_wrong_and_failing_changes_are_rejected_and_the_search_continues(monkeypatch):
    propose_only(monkeypatch, RecipeChange("amp", "wrong", "{model}[0].weight.data.neg_()"))
    propose_only(monkeypatch, RecipeChange("tf32", "failing", "{model}.forward = None"))
    for source in (INLINE, SHORT_WITHOUT_LOADER):
        report = tune_cell(source, build_namespace(DEFINITIONS), ["tf32", "amp", "fused"])
        assert [trial.outcome for trial in report.trials] == ["failed", "wrong", "kept"]


def test_each_model_of_a_gan_gets_its_line(monkeypatch):
    source = """
critic = nn.Linear(2, 1)
critic_opt = torch.optim.SGD(critic.parameters(), 0.01)
for x, _ in batches:
    for sign, optimizer in ((1, critic_opt), (-1, opt)):
        optimizer.zero_grad()
        (sign * critic(net(x)).mean()).backward()
        optimizer.step()
"""
    variables = build_namespace(DEFINITIONS)
    plan = wc.precision.plan_precision("bf16", "cpu")
    monkeypatch.setattr(candidates, "plan_precision", lambda *_: plan)
    report = tune_cell(source, variables, ["amp", "fused"])
    assert "optimize_model(net," in report["amp"].code and "optimize_model(critic," in report["amp"].code
    assert "fuse(critic_opt)" in report["fused"].code and report["fused"].drift.gradient == 0


@pytest.mark.parametrize(
    ("source", "expected_code"),
    [
        (
            "numbered = enumerate(batches)\n" + INLINE.replace("x, y in batches", "_, (x, y) in numbered"),
            "# Insert before line 1 of the cell, `numbered = enumerate(batches)`\nbatches = wc.memory.make_",
        ),
        (LOCAL_WARMUP, "# Insert before line 12 of the cell, `fit()`\nbatches = wc.memory.make_loader("),
        (BUILT_IN_FUNCTION, "DataLoader(...):\nloader_options = dict(shuffle=False)"),
        (
            INLINE.replace("in batches", "in options.batches"),
            "\noptions.batches = wc.memory.make_loader(options.batches",
        ),
        (
            INLINE.replace(
                "    for x, y in batches", "    loader = DataLoader(data, 4)\n    for x, y in loader"
            ),
            "If every epoch builds the same loader",
        ),
        (
            INLINE.replace("loss.backward()", "net[0].bias.grad, = torch.autograd.grad(loss, net[0].bias)"),
            "batches = wc.memory.make_loader(batches",
        ),
    ],
    ids=["wrapped", "global", "unnamed", "alias", "rebuilt", "no_backward"],
)
def test_loader_code_goes_where_rebinding_takes_effect(source, expected_code, monkeypatch):
    propose_only(monkeypatch, RecipeChange("pinning", "Sequential", "", {"shuffle": False}))
    variables = build_namespace(
        DEFINITIONS + "import types; options = types.SimpleNamespace(batches=batches)"
    )
    trial = tune_cell(source, variables, ["pinning"])["pinning"]
    assert expected_code in trial.code and trial.speedup, trial.reason


def test_loader_is_not_changed_if_each_step_restarts_it():
    source = INLINE.replace("in batches", "in (next(iter(batches)) for _ in range(50))")
    trial = tune_cell(source, build_namespace(DEFINITIONS), ["resident"])["resident"]
    assert trial.outcome == "not tried" and "iterating over one DataLoader" in trial.reason


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="spawning is slow")
def test_workers_are_timed_on_the_loop_and_applied(monkeypatch):
    monkeypatch.setattr(hardware, "get_start_method", lambda: "fork")
    propose_only(monkeypatch, RecipeChange("workers", "1 worker", "", {"num_workers": 1}))
    slow_loader = """
class SlowDataset(TensorDataset):
    def __getitem__(self, index):
        advance_clock(50)  # a worker advances its own copy of the clock
        return super().__getitem__(index)

batches = DataLoader(SlowDataset(X, Y), 4)
"""
    variables = build_namespace(DEFINITIONS + slow_loader)
    cell = create_cell(INLINE, variables)
    report = wc.tune_training(cell, 600, only=["workers"], progress=False)
    assert report.speedup.ratio > 3 and variables["batches"].num_workers == 0
    with inject_sections(report.sections):
        cell()
    assert variables["batches"].num_workers == 1 and len(variables["losses"]) == 24


def test_command_tunes_a_script_and_writes_none_of_its_files(tmp_path, capsys):
    script = tmp_path / "train.py"
    header = IMPORTS + "import sys\nfrom tests.tune.loops import advance_clock\ndevice = 'cpu'"
    script.write_text(header + DEFINITIONS + SHORT_WITHOUT_LOADER + "torch.save(network, sys.argv[1])")
    assert main(["tune", "--budget", "600", "--only", "fused", str(script), str(tmp_path / "model.pt")]) == 0
    output = capsys.readouterr().out
    assert "of train.py, `for start in" in output and "wc.tune.fuse(adam)" in output
    assert not (tmp_path / "model.pt").exists()


def test_injected_code_rebinds_a_local_variable_and_ends_tracing():
    source = "def fit(loader):" + textwrap.indent(INLINE, "    ").replace("batches", "loader")
    source += "fit(batches)\nlosses.append(sys.gettrace())"
    variables = build_namespace(DEFINITIONS + "import sys")
    cell = create_cell(source, variables)
    report = wc.tune_training(cell, 600, only=["fused"], progress=False)
    (section,) = report.sections
    with inject_sections([replace(section, code=section.code + "\nloader = list(loader)[:3]")]):
        cell()
    assert variables["opt"].defaults["fused"] and variables["losses"][6:] == [sys.gettrace()]


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("x = 1", "before its second training step"),
        (SHORT_WITHOUT_LOADER.replace("20", "12"), "ended after 3 steps, and tuning needs at least 4"),
        (
            INLINE
            + "        raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0')",
            r"runs out of memory \(CUDA out of memory. Tried to allocate 2.00 GiB\)",
        ),
        (INLINE + "        torch.empty(2**58)", "runs out of memory .*DefaultCPUAllocator"),
    ],
    ids=["no_loop", "three_steps", "gpu_memory", "ram"],
)
def test_cell_that_cannot_be_tuned_is_explained_and_restored(source, expected_message):
    variables = build_namespace(DEFINITIONS)
    before = compute_fingerprint(variables)
    with pytest.raises(wc.tune.TuneError, match=expected_message):
        tune_cell(source, variables)
    assert compute_fingerprint(variables) == before


def test_fp16_with_loss_scaling_is_measured_and_leaves_no_patch(monkeypatch):
    plan = replace(wc.precision.plan_precision("bf16", "cpu"), mode="fp16")
    monkeypatch.setattr(candidates, "plan_precision", lambda *_: plan)
    for setup in ("", "wc.tune.fuse(opt)"):
        variables = build_namespace(DEFINITIONS + setup)
        before = compute_fingerprint(variables)
        trial = tune_cell(INLINE, variables, ["amp"])["amp"]
        assert compute_fingerprint(variables) == before
        assert trial.speedup and trial.code.endswith("wc.tune.scale_losses(opt)"), trial.reason


def test_live_recipe_changes_objects_that_have_no_variable(monkeypatch):
    propose_only(monkeypatch, RecipeChange("pinning", "Wide", "", {"batch_size": 24}))
    source = BUILT_IN_FUNCTION.replace(
        "            F.cross", "            advance_clock(2000 // len(x) ** 2)\n            F.cross"
    )
    source = source.replace("index % 4 == 3 or index == 9", "losses.append(len(x)) is None")
    source = source.replace("3 * epoch", "10 * epoch") + "losses.append(len(next(iter(batches))[0]))"
    variables = build_namespace(DEFINITIONS)
    report = tune_cell(source, variables, ["pinning", "fused"])
    create_iterator = torch.utils.data.DataLoader.__iter__
    with inject_sections(report.sections):
        create_cell(source, variables)()
    assert variables["losses"] == [24] * 4 + [True, 4]
    assert torch.utils.data.DataLoader.__iter__ is create_iterator


@pytest.mark.gpu
@pytest.mark.parametrize("builds_model", [False, True])
def test_cuda_kinds_are_measured_and_restored(builds_model):
    source = "net = create_model()\nopt = torch.optim.AdamW(net.parameters())" * builds_model + INLINE
    variables = build_namespace(DEFINITIONS + "torch.zeros(1, device=device)", "cuda")
    before = compute_fingerprint(variables)
    kinds = ["fused", "graphs", "pinning", "prefetch", "batch", "resident", "optimizer_graph"]
    report = tune_cell(source, variables, kinds)
    assert compute_fingerprint(variables) == before
    for kind in ("fused", "graphs", "resident"):
        assert report[kind].speedup, (kind, report[kind].reason)
    create_cell(paste_code(source, report), variables)()
    assert torch.tensor(variables["losses"]).isfinite().all()


@pytest.mark.gpu
def test_cudnn_benchmark_and_attention_backends_are_measured():
    definitions = """
X = torch.randn(48, 3, 8, 8)
batches = DataLoader(TensorDataset(X, Y), 4)
layer = nn.TransformerEncoderLayer(64, 1, 64, batch_first=True)
net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Flatten(2), layer, nn.Flatten(), nn.Linear(512, 2))
opt = torch.optim.AdamW(net.cuda().parameters())
wc.precision.optimize_model(net, "bf16", memory_format="keep")
"""
    variables = build_namespace(DEFINITIONS + definitions, "cuda")
    before = compute_fingerprint(variables)
    report = tune_cell(INLINE, variables, ["cudnn", "attention"])
    assert compute_fingerprint(variables) == before
    assert sum(bool(trial.speedup) for trial in report.trials) >= 3 and report["cudnn"].speedup, str(report)
