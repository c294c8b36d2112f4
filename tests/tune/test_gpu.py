"""Every kind of change, on a real GPU."""

import pytest
import torch

import wincore_nb as wc
from tests.tune.loops import (
    ATTENTION,
    CONVOLUTIONS,
    build_namespace,
    compute_fingerprint,
    run_search,
    train_epoch,
)
from wincore_nb.precision import DeviceFacts, plan_precision
from wincore_nb.tune import candidates, recipe_runner, tuner

pytestmark = pytest.mark.gpu
MEASURED_OUTCOMES = ("kept", "replaced", "within noise", "slower", "apart")
RECURRENT = """
net = nn.LSTM(8, 16, 2, dropout=0.1, batch_first=True).to(device)
opt = torch.optim.Adam(net.parameters())
batches = DataLoader(TensorDataset(torch.randn(64, 20, 8), torch.randint(16, (64,))), 8)

def train():
    for x, y in batches:
        F.cross_entropy(net(x.to(device))[0].float().mean(1), y.to(device)).backward()
        opt.step()
        opt.zero_grad()
"""


@pytest.mark.parametrize("trained", [False, True])
def test_every_kind_runs_on_convnet_and_is_restored(trained, monkeypatch):
    monkeypatch.setattr(wc.hardware, "count_usable_cores", lambda: 2)
    variables = build_namespace(CONVOLUTIONS, "cuda")
    if trained:
        train_epoch(variables)
    before = compute_fingerprint(variables)
    report = run_search(variables, skip=["compile", "resident"])
    print(report)
    assert compute_fingerprint(variables) == before
    for kind in (
        "tf32",
        "amp",
        "channels_last",
        "fused",
        "graphs",
        "backward_thread",
        "prefetch",
        "cudnn",
        "checkpointing",
    ):
        assert report[kind].outcome in MEASURED_OUTCOMES, kind
    assert "too few updates" in report["batch"].reason
    for trial in report.trials if trained else ():
        with torch.backends.cudnn.flags(enabled=True):
            pasted = build_namespace(CONVOLUTIONS + trial.code, "cuda")
            losses = [sum(train_epoch(pasted)) for _ in range(8)]
        torch.set_float32_matmul_precision("highest")
        assert losses[-1] < losses[0], trial.code


def test_pinning_is_tried_alone():
    assert (
        run_search(build_namespace(CONVOLUTIONS, "cuda"), only=["pinning"])["pinning"].outcome
        in MEASURED_OUTCOMES
    )


def test_attention_backends_get_separate_trials():
    variables = build_namespace(ATTENTION + "wc.precision.optimize_model(net, 'bf16')", "cuda")
    report = run_search(variables, only=["attention"])
    print(report)
    assert len(report.trials) == 3 and sum(trial.outcome in MEASURED_OUTCOMES for trial in report.trials) >= 2


def test_gpu_without_bf16_gets_loss_scaling(monkeypatch):
    turing = DeviceFacts("cuda", "Tesla T4", (7, 5))
    monkeypatch.setattr(candidates, "plan_precision", lambda mode, device: plan_precision(mode, turing))
    variables = build_namespace(CONVOLUTIONS + "wc.tune.fuse(opt)", "cuda")
    before = compute_fingerprint(variables)
    trial = run_search(variables, only=["amp"])["amp"]
    assert compute_fingerprint(variables) == before
    assert trial.outcome in MEASURED_OUTCOMES and "wc.tune.scale_losses(opt)" in trial.code


def test_largest_batch_fits_and_twice_its_size_does_not():
    source = (
        CONVOLUTIONS.replace("(44, 3, 6, 6)", "(8, 3, 66, 66)")
        .replace("(44,)", "(8,)")
        .replace("(128,", "(32768,")
    )
    source += "batches = DataLoader(torch.utils.data.Subset(data, [0, 1] * 50_000), 256)"
    variables = build_namespace(source, "cuda")
    torch.cuda.empty_cache()
    reserved_gib = torch.cuda.memory_reserved() / 2**30  # by libraries' workspaces, after other tests
    with wc.memory.limit_vram(gib=reserved_gib + 1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe_runner, "_MAX_TIMING_S", 0.1)
        before = compute_fingerprint(variables)
        trial = run_search(variables, only=["batch"])["batch"]
        assert compute_fingerprint(variables) == before and "fills" in trial.reason
        exec(trial.code, variables)
        x, y = next(iter(variables["batches"]))
        variables["train"](x, y)
        assert len(x) == trial.batch_size
        with pytest.raises(torch.OutOfMemoryError):
            variables["train"](x.repeat(2, 1, 1, 1), y.repeat(2))


def test_snapshot_uses_no_vram_and_restores_after_oom():
    source = (
        CONVOLUTIONS + "net.register_buffer('big', torch.ones(2**29, dtype=torch.uint8, device=device))\n"
    )
    source = source.replace(
        "    schedule.step()",
        "    schedule.step(); torch.empty(2**40 * bool(opt.defaults['fused']), device=device)",
    )
    variables = build_namespace(source, "cuda")
    weights = [p.clone() for p in variables["net"].parameters()]
    with wc.memory.limit_vram(gib=0.9):
        report = run_search(variables, only=["fused"])
    assert report["fused"].reason == "it ran out of memory" and not variables["opt"].state
    assert all(map(torch.equal, weights, variables["net"].parameters()))


def test_compile_combines_with_cuda_graphs():
    variables = build_namespace(CONVOLUTIONS, "cuda")
    before = compute_fingerprint(variables)
    report = run_search(variables, only=["graphs", "compile", "amp"])
    print(report)
    assert compute_fingerprint(variables) == before
    assert report["compile"].outcome in MEASURED_OUTCOMES and report["graphs"].outcome in MEASURED_OUTCOMES


def test_interrupt_on_cudnn_thread_restores_state():
    source = CONVOLUTIONS.replace("    schedule.step()", "    interrupt()") + (
        "import _thread\nsent = __import__('queue').Queue()\n"
        "def interrupt():\n"
        "    if torch.backends.cudnn.benchmark and sent.empty():\n"
        "        sent.put(1); _thread.interrupt_main(); time.sleep(0.5)\n"
    )
    variables = build_namespace(source, "cuda")
    before = compute_fingerprint(variables)
    with pytest.raises(KeyboardInterrupt):
        run_search(variables, only=["cudnn"])
    assert compute_fingerprint(variables) == before


def test_layer_with_lazy_cache_is_graphed():
    class Cached(torch.nn.Linear):
        def forward(self, x):
            if len(self.table) < len(x):
                self.register_buffer("table", torch.arange(len(x), device="cuda"))
            return super().forward(x) + self.table

    model, x = Cached(3, 3).cuda(), torch.ones(3, device="cuda")
    model.register_buffer("table", torch.zeros(0, device="cuda"))
    model.forward = wc.tune.graphed(model)
    for _ in range(2):
        (actual := model(x)).sum().backward()
    with torch.no_grad():
        assert model.forward.replays == 2 and actual.equal(model(x))


def test_recurrent_model_gets_loss_scaling_in_fp16_and_trains_with_every_graph():
    variables = build_namespace(RECURRENT, "cuda")
    kinds = ["amp", "fused", "graphs", "optimizer_graph", "backward_thread"]
    report = wc.tune_training(variables["train"], 600, only=kinds, progress=False)
    print(report)
    assert all(("scale_losses(" in trial.code) == ('"fp16"' in trial.code) for trial in report.trials)
    assert not [trial for trial in report.trials if trial.outcome in ("failed", "wrong")]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_workers_are_timed_with_prefetching_under_cuda_graphs(monkeypatch):
    monkeypatch.setattr(wc.hardware, "count_usable_cores", lambda: 3)
    monkeypatch.setattr(tuner, "waits_for_data", lambda *_: True)
    graphs = "wc.tune.graph_optimizer(opt); net.forward = wc.tune.graphed(net)"
    report = run_search(build_namespace(CONVOLUTIONS + graphs, "cuda"), only=["workers", "prefetch"])
    assert report["together"].outcome in MEASURED_OUTCOMES, report
