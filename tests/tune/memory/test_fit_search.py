"""The search as a user sees it. On a CPU, `max_memory` limits the tensors that a trace counts."""

import pickle
from types import SimpleNamespace

import pytest
import torch

import wincore_nb as wc
from tests.tune.loops import compute_fingerprint
from tests.tune.memory import programs
from tests.tune.memory.programs import NO_LOADER, build_program, compute_error, fit_program, train_one_epoch
from wincore_nb.memory.fragmentation import is_fragmentation_reduced, preserve_allocator_settings
from wincore_nb.results.formatting import format_size
from wincore_nb.tune.memory import memory_changes
from wincore_nb.tune.recipe_injection import inject_sections

KIB = 2**10
pytestmark = pytest.mark.slow
FIXED_BATCH_SIZE = programs.RESIDUAL + "compute_loss = lambda x, y: net(x).view(16, -1).square().mean()\n"
CENTERED = programs.RESIDUAL.replace("x = block(x)", "x = block(x - x.mean(0))")
# Fails as a GPU would, if the model receives the whole batch with no layer checkpointed.
FAILING = (
    programs.RESIDUAL
    + """
def allocate(layer, args):
    if len(args[0]) == 16 and "forward" not in vars(layer):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0")

net.blocks[0].register_forward_pre_hook(allocate)

def train(x, y):
    opt.zero_grad()
    (loss := compute_loss(x, y)).backward()
    opt.step()
    return loss
"""
)
POSITIONAL = """
class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(40, 16), nn.Embedding(32, 16)
        self.body = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16))

    def forward(self, x):
        return self.body(self.tokens(x) + self.positions(torch.arange(32))).sum(-1)

net = Decoder()
opt = torch.optim.AdamW(net.parameters())
batches = DataLoader(TensorDataset(torch.randint(40, (48, 32)), torch.randn(48, 32)), 12)
compute_loss = lambda x, y: F.mse_loss(net(x), y)
"""
SCALER_LOOP = "scaler = torch.amp.GradScaler(device, 64.0)" + programs.LOOP.replace(
    "loss.backward()", "scaler.scale(loss).backward()"
).replace("opt.step()", "scaler.step(opt), scaler.update()")
TWO_MODELS = """
def build_network(inputs, outputs):
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3)]
    return nn.Sequential(nn.Linear(inputs, 32), *blocks, nn.Linear(32, outputs))

generator, critic = build_network(4, 3), build_network(3, 1)
optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
batches = DataLoader(torch.randn(32, 64, 3), 16)
"""
GAN_LOOP = """
for epoch in range(epoch_count):
    for real in batches:
        fake = generator(torch.randn(16, 64, 4))
        critic.zero_grad()
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        optimizers[1].step()
        generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[0].step()
"""
WIDE_OUTPUT = """
net = nn.Sequential(nn.Conv2d(3, 12, 1), nn.GELU(), nn.Conv2d(12, 6, 1))
opt = torch.optim.Adam(net.parameters())
batches = DataLoader(TensorDataset(torch.randn(32, 3, 16, 16), torch.randint(6, (32, 16, 16))), 16)
"""
RECURRENT = """
net = nn.GRU(8, 16, num_layers=2)
opt = torch.optim.SGD(net.parameters(), 0.1)
"""
RECURRENT_LOOP = """
state = torch.zeros(2, 12, 16)
for step in range(4 * epoch_count):
    output, state = net(torch.randn(5, 12, 8), state.detach())
    opt.zero_grad()
    output.square().mean().backward()
    opt.step()
"""


@pytest.mark.parametrize(
    ("setup", "loop", "limit_kib", "expected_code"),
    [
        (programs.RESIDUAL, programs.LOOP, 500, "wc.tune.split_batches(net, size="),
        (programs.LANGUAGE, programs.LOOP, 1300, "wc.tune.chunk_cross_entropy(net"),
        (programs.LANGUAGE, NO_LOADER, 700, "wc.tune.chunk_cross_entropy(net"),
        (programs.BATCH_NORM, programs.LOOP, 1400, "wc.tune.checkpoint_layers(net.first, net.second"),
        (FIXED_BATCH_SIZE, programs.LOOP, 500, "wc.tune.split_batches(net, size="),
        (POSITIONAL, NO_LOADER, 350, "wc.tune.split_batches(net, size="),
        (programs.RESIDUAL, SCALER_LOOP, 500, "wc.tune.split_batches(net, size="),
    ],
    ids=["residual", "language", "no_loader", "batch_norm", "fixed_batch_size", "positional", "scaler"],
)
def test_recipe_fits_and_trains_like_unmodified_loop(setup, loop, limit_kib, expected_code):
    variables, train_fn = build_program(setup, loop)
    before = compute_fingerprint(variables)
    report = fit_program(train_fn, limit_kib * KIB)
    assert compute_fingerprint(variables) == before
    assert expected_code in report.code and expected_code in str(report), report
    assert report.best.peak_bytes <= report.limit_bytes < report.peak_bytes
    assert report.best.drift.gradient < 1e-4 and report.best.verified_samples == report.batch_size
    for trial in (each for each in report.trials if each.peak_bytes):
        assert trial.predicted_bytes == pytest.approx(trial.peak_bytes, rel=0.1), report
    tuned = train_one_epoch(setup, loop, report.sections)
    assert compute_error(tuned, train_one_epoch(setup, loop)) < 1e-3


@pytest.mark.parametrize(
    ("setup", "reason"), [(programs.BATCH_NORM, "batch norm"), (CENTERED, "mixes samples")]
)
def test_micro_batches_that_change_mathematics_are_listed_apart(setup, reason):
    report = fit_program(build_program(setup)[1], 400 * KIB)
    trial = report["micro_batches"]
    assert (trial.outcome, report.code, report.best) == ("apart", "", None)
    assert reason in trial.reason and "wc.tune.split_batches(net, size=" in trial.line
    assert trial.predicted_bytes < 400 * KIB and "Changes that alter the mathematics" in str(report)


def test_peak_of_gan_with_unequal_micro_batches_is_predicted():
    report = fit_program(build_program(TWO_MODELS, GAN_LOOP)[1], 1300 * KIB, only=["micro_batches"])
    assert "split_batches(generator, size=6)" in report.code, report
    assert report.best.predicted_bytes == pytest.approx(report.best.peak_bytes, rel=0.1)


@pytest.mark.parametrize(
    "statements",
    [
        "loss = F.cross_entropy(net(x), y)",
        "loss = F.cross_entropy(output := net(x), y)",
        "loss = F.cross_entropy(output := net(x), y); loss.item()",
        "output = net(x); loss = F.cross_entropy(output - output.mean(0), y)",
    ],
    ids=["released", "held", "read_early", "mixed"],
)
def test_peak_of_micro_batches_with_large_output_is_predicted(statements):
    loop = programs.LOOP.replace("loss = compute_loss(x.to(device), y.to(device))", statements)
    report = fit_program(build_program(WIDE_OUTPUT, loop)[1], 700 * KIB, only=["micro_batches"])
    assert "split_batches(net" in report.code, report
    assert report.best.predicted_bytes == pytest.approx(report.best.peak_bytes, rel=0.05)


@pytest.mark.parametrize("device", programs.DEVICES)
def test_plan_that_runs_out_of_memory_is_repeated_with_less_fragmentation(device, monkeypatch):
    def allocate_activations(layer, args):
        if len(args[0]) == 16 and not is_fragmentation_reduced():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0")

    propose_change = memory_changes.propose_allocator_change
    gpu_loop = SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(memory_changes, "propose_allocator_change", lambda _: propose_change(gpu_loop))
    variables, train_fn = build_program(programs.RESIDUAL, device=device)
    variables["net"].head.register_forward_pre_hook(allocate_activations)
    report = fit_program(train_fn, None, only=["fused"])
    assert "wc.memory.reduce_fragmentation()" in report.code and not is_fragmentation_reduced(), report
    variables["epoch_count"] = 1
    with preserve_allocator_settings(), inject_sections(report.sections):
        train_fn()


def test_batch_dimension_of_recurrent_model_is_second():
    report = fit_program(build_program(RECURRENT, RECURRENT_LOOP)[1], "1GiB", only=[])
    assert report.batch_size == 12
    assert report.peak_bytes == pytest.approx(report.best.peak_bytes, rel=0.1)


def test_loss_that_needs_all_logits_is_reported_and_not_chunked():
    setup = programs.LANGUAGE.replace("net(x).view", "net(x).clamp(-9, 9).view")
    report = fit_program(build_program(setup)[1], "1GiB", only=["chunked_loss"])
    assert "needs all of them" in report["chunked_loss"].reason and not report.code


def test_device_size_is_listed_once_if_limit_rounds_to_it():
    report = fit_program(build_program(programs.RESIDUAL)[1], "4.045GiB", only=[])
    sizes = [format_size(each.memory_bytes) for each in report.capacities]
    assert sizes.count("4.0 GiB") == 1


def test_shortfall_is_memory_that_would_suffice():
    train_fn = build_program(programs.LANGUAGE)[1]
    report = fit_program(train_fn, 300 * KIB)
    assert report.best is None and "Nothing fits in 300 KiB" in str(report) and "KiB more" in str(report)
    assert report["optimizer_state"].predicted_bytes < report.recipe_peak.total_bytes
    assert fit_program(train_fn, int(1.1 * (report.limit_bytes + report.shortfall_bytes))).best


def test_peak_is_split_by_kind_and_layer_and_predicted_for_other_batches():
    variables, train_fn = build_program(programs.RESIDUAL)
    report = pickle.loads(pickle.dumps(fit_program(train_fn, "1GiB", only=[])))
    peak, weight_bytes = report.baseline_peak, sum(each.nbytes for each in variables["net"].parameters())
    assert report.code == "" and "fits in 1.0 GiB as it is" in str(report)
    assert (
        peak.bytes_by_kind["weights"] == weight_bytes and sum(peak.bytes_by_kind.values()) == peak.total_bytes
    )
    assert peak.bytes_by_kind["optimizer state"] == pytest.approx(2 * weight_bytes, rel=0.01)
    # The norm's output and statistics, two wide tensors and the sum, for each of 16 × 48 positions.
    assert peak.bytes_by_layer["net.blocks.1"] == 16 * 48 * 4 * (16 + 2 + 2 * 64 + 16)
    larger = fit_program(
        build_program(programs.RESIDUAL.replace("labels), 16)", "labels), 64)"))[1], "1GiB", only=[]
    )
    assert report.predict_peak_bytes(64) == pytest.approx(larger.best.peak_bytes, rel=0.02)
    row = report.capacities[0]
    assert 0.9 * row.memory_bytes < report.predict_peak_bytes(row.max_batch_size) < row.memory_bytes
    assert len(report.to_frame()) == len(report.trials)


def test_loop_without_loader_gets_same_prediction_for_other_batches():
    reports = [
        fit_program(build_program(programs.LANGUAGE, loop)[1], "1GiB", only=[])
        for loop in (programs.LOOP, NO_LOADER)
    ]
    for batch_size in (4, 100):
        expected_bytes = reports[0].predict_peak_bytes(batch_size)
        assert reports[1].predict_peak_bytes(batch_size) == pytest.approx(expected_bytes, rel=0.1)


@pytest.mark.parametrize("source", ["cell", "batches", "list(batches)"])
def test_out_of_memory_error_starts_search_and_is_not_raised(source):
    variables, train_fn = build_program(FAILING)
    options = {"only": ["fused"], "progress": False}
    before = compute_fingerprint(variables)
    if source == "cell":
        report = wc.tune_training(train_fn, 600, **options)
    else:
        loader = eval(source, variables)
        before = compute_fingerprint(variables)
        report = wc.tune.search(
            variables["train"], variables["net"], loader, 600, variables=variables, **options
        )
    assert compute_fingerprint(variables) == before
    assert report["Unmodified"].reason == "it ran out of memory" and report.best is None


def test_step_function_gets_code_to_run_before_loop():
    variables = build_program(FAILING)[0]
    arguments = (variables[name] for name in ("train", "net", "batches"))
    options = {"variables": variables, "progress": False, "skip": ["amp", "compile"]}
    report = wc.tune.search(*arguments, 600, max_memory=500 * KIB, **options)
    exec(report.code, variables)
    assert variables["train"](*next(iter(variables["batches"]))).item() > 0


@pytest.mark.parametrize("max_memory", ["8", "much", 8, -1, float("nan"), [8]])
def test_invalid_max_memory_is_rejected(max_memory):
    with pytest.raises(wc.tune.TuneError, match="max_memory must be a size"):
        wc.tune_training(lambda: None, max_memory=max_memory)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setup", "scale", "free_gib", "skip"),
    [
        (programs.RESIDUAL, 1024, 0.7, ["compile"]),
        (programs.LANGUAGE.replace("600", "30_000"), 16, 0.7, ["compile"]),
        (programs.BATCH_NORM, 640, 0.9, ["compile", "amp"]),
    ],
    ids=["residual", "language", "batch_norm"],
)
def test_loop_that_exceeds_gpu_limit_gets_recipe_that_fits(setup, scale, free_gib, skip):
    options = {"device": "cuda", "scale": scale}
    wc.memory.free()
    with wc.memory.limit_vram(gib=torch.cuda.memory_reserved() / 2**30 + free_gib):
        with pytest.raises(torch.OutOfMemoryError):
            train_one_epoch(setup, programs.LOOP, **options)
        report = wc.tune_training(build_program(setup, **options)[1], 5, skip=skip, progress=False)
        tuned = train_one_epoch(setup, programs.LOOP, report.sections, **options)
    assert report.best.predicted_bytes == pytest.approx(report.best.peak_bytes, rel=0.1), report
    assert compute_error(tuned, train_one_epoch(setup, programs.LOOP, **options)) < 0.05, report


def test_native_error_in_resumed_loop_does_not_crash_process():
    loop = (
        programs.LOOP
        + "        with pytest.raises(RuntimeError):\n            torch.ones(2, 3) @ torch.ones(2, 3)\n"
    )
    train_fn = build_program(f"import pytest\n{programs.RESIDUAL}", loop)[1]
    assert wc.tune_training(train_fn, 600, only=[], progress=False).before_s > 0
