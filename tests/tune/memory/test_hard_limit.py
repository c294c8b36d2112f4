"""The search on a device that raises when it is full, so that its own experiments must fit too."""

import gc

import pytest
import torch
from torch import nn

import wincore_nb as wc
from tests.tune.memory.memory_cap import MemoryCap
from tests.tune.memory.programs import DEVICES, LOOP, NO_LOADER, build_program, fit_program
from wincore_nb._torch.mutable_state_walker import MutableStateWalker
from wincore_nb._torch.patches import Patches
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.tune.memory.offloading import OffloadedTensor
from wincore_nb.tune.memory.reduced_loop import defragment_state
from wincore_nb.tune.memory.sliced_update import install_sliced_updates
from wincore_nb.tune.recipe_injection import inject_sections

KIB = 2**10
KV_CACHE = """
from transformers import LlamaConfig, LlamaForCausalLM
options = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
net = LlamaForCausalLM(LlamaConfig(vocab_size=200, **options))
opt = torch.optim.AdamW(net.parameters())
tokens = torch.randint(200, (64, 32))
batches = DataLoader(TensorDataset(tokens, tokens), 32)
compute_loss = lambda x, y: net(input_ids=x, labels=y).loss
"""
LARGE_TABLE = """
net = nn.Sequential(nn.Embedding(8000, 16), nn.Linear(16, 5))
opt = torch.optim.Adam(net.parameters(), foreach=True)
batches = DataLoader(TensorDataset(torch.randint(8000, (16,)), torch.randint(5, (16,))), 8)
compute_loss = lambda x, y: F.cross_entropy(net(x), y)
"""
LARGE_STATE = """
net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
net.register_buffer("table", torch.zeros(2**20))
opt = torch.optim.Adam(net.parameters())
batches = DataLoader(TensorDataset(torch.randn(32, 160, 2), torch.randn(32, 160, 1)), 16)
compute_loss = lambda x, y: F.mse_loss(net(x), y)
"""
LARGE_SAMPLE = """
net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
opt = torch.optim.Adam(net.parameters())
batches = DataLoader(TensorDataset(torch.randn(8, 1024, 2), torch.randn(8, 1024, 1)), 4)
compute_loss = lambda x, y: F.mse_loss(net(x), y)
"""
LARGE_LOGITS = """
net = nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 1000))
opt = torch.optim.Adam(net.parameters())
tokens = torch.randint(1000, (8, 128))
batches = DataLoader(TensorDataset(tokens, tokens.roll(1)), 4)
compute_loss = lambda x, y: F.cross_entropy(net(x).flatten(0, 1), y.flatten())
"""
LARGE_OUTPUT = """
net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Tanh(), nn.Conv2d(4, 64, 1))
opt = torch.optim.Adam(net.parameters())
batches = DataLoader(TensorDataset(torch.randn(32, 1, 16, 16), torch.randint(64, (32, 16, 16))), 16)
compute_loss = lambda x, y: F.cross_entropy(net(x), y)
"""
SAMPLE_LISTS = """
class Detector(nn.Sequential):
    def forward(self, samples, targets):
        logits = torch.cat([nn.Sequential.forward(self, each) for each in samples])
        return {"class": F.cross_entropy(logits, torch.cat([each["labels"] for each in targets]))}

net = Detector(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 4))
opt = torch.optim.Adam(net.parameters())
lengths = torch.randint(60, 120, (24,)).tolist()
data = [(torch.randn(length, 2), {"labels": torch.randint(4, (length,))}) for length in lengths]
batches = DataLoader(data, 12, collate_fn=lambda samples: tuple(zip(*samples)))
compute_loss = lambda x, y: sum(net(list(x), list(y)).values())
"""


def fit_under_cap(setup, limit_kib, loop=LOOP):
    """Return the report, after checking that the loop fails as it is and trains with the recipe."""
    with MemoryCap(limit_kib * KIB).emulate_gpu() as cap:
        with pytest.raises(torch.OutOfMemoryError):
            build_program(setup, loop, epoch_count=1)[1]()
        gc.collect()
        variables, train_fn = build_program(setup, loop)
        before_bytes = cap.allocated_bytes
        report = wc.tune_training(train_fn, 600, skip=["amp", "compile", "checkpointing"], progress=False)
        gc.collect()
        assert report.best and cap.allocated_bytes <= before_bytes, report
        variables["epoch_count"] = 1
        with inject_sections(report.sections):
            train_fn()
    assert report.best.predicted_bytes == pytest.approx(report.best.peak_bytes, rel=0.1), report
    assert report.best.drift.gradient < 1e-4
    return report


@pytest.mark.slow
def test_plan_that_runs_out_of_memory_is_followed_by_largest_that_fits():
    """The cap stands for fragmentation: the search believes that it has more memory."""

    def find_micro_batch_size(limit_kib, cap_kib):
        with MemoryCap(cap_kib * KIB).emulate_gpu(limit_kib * KIB):
            report = fit_program(build_program(LARGE_STATE)[1], None, only=["micro_batches"])
        failures = [each for each in report.trials if each.reason == "it ran out of memory"]
        return int(report.best.label.split()[-1]), len(failures)

    assert find_micro_batch_size(5800, 5800) == (8, 0)
    assert find_micro_batch_size(5800, 4900) == (4, 2)


def measure_unmodified_bytes(setup):
    with MemoryCap(2**30).emulate_gpu():
        return fit_program(build_program(setup)[1], "1GiB", only=[]).best.peak_bytes


@pytest.mark.slow
def test_language_model_with_kv_cache_gets_recipe():
    assert "split_batches(net" in fit_under_cap(KV_CACHE, 1600).code


@pytest.mark.slow
def test_optimizer_step_that_does_not_fit_is_predicted_and_fused():
    report = fit_under_cap(LARGE_TABLE, 2400)
    assert report.best.label == "Fused optimizer"
    assert report.peak_bytes == pytest.approx(measure_unmodified_bytes(LARGE_TABLE), rel=0.05)


@pytest.mark.slow
def test_device_that_holds_one_sample_gets_recipe_with_warning():
    report = fit_under_cap(LARGE_SAMPLE, 1300)
    assert "split_batches(net, size=1)" in report.code and "only one sample" in report.advice[0]
    assert report.peak_bytes == pytest.approx(measure_unmodified_bytes(LARGE_SAMPLE), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [LOOP, NO_LOADER], ids=["loader", "no_loader"])
def test_output_that_does_not_fit_is_never_joined(loop):
    assert "split_batches(net" in fit_under_cap(LARGE_OUTPUT, 900, loop).code


@pytest.mark.slow
def test_loop_that_skips_incomplete_batches_gets_recipe():
    loop = LOOP.replace(
        "        opt.zero_grad", "        if len(x) < 4:\n            continue\n        opt.zero_grad"
    )
    assert "split_batches(net" in fit_under_cap(LARGE_SAMPLE, 1300, loop).code


@pytest.mark.slow
def test_list_of_samples_is_split():
    assert "dim=None)" in fit_under_cap(SAMPLE_LISTS, 700, LOOP.replace(".to(device)", "")).code


@pytest.mark.slow
def test_logits_of_one_sample_that_do_not_fit_are_chunked():
    assert "chunk_cross_entropy(net" in fit_under_cap(LARGE_LOGITS, 900).code


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"foreach": True, "weight_decay": 0.1}])
def test_sliced_update_equals_usual_update(options, device):
    def train_weights():
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in [(50, 7), (3,), (), (1, 90)]]
        optimizer = torch.optim.AdamW(weights, 0.1, **options)
        for _ in range(3):
            sum(each.sin().sum() for each in weights).backward()
            optimizer.step()
        return weights, [each["step"] for each in optimizer.state.values()]

    expected = train_weights()
    install_sliced_updates(patches := Patches())
    try:
        torch.testing.assert_close(train_weights(), expected)
    finally:
        patches.undo()


@pytest.mark.parametrize("device", DEVICES)
def test_offloaded_tensor_keeps_values_and_strides(device):
    base = torch.arange(48.0, device=device).view(2, 3, 8)
    for tensor in (base, base.permute(2, 0, 1), base[:, 1:, 2:7], base[:1].expand(4, 3, 8)):
        torch.testing.assert_close(OffloadedTensor(tensor).load_tensor(), tensor, check_stride=True)


@pytest.mark.gpu
def test_scattered_optimizer_state_is_reallocated_with_its_values():
    weight = nn.Parameter(torch.ones(2**19, device="cuda"))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    torch.cuda.empty_cache()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")  # its cached block is split for the next tensor
    momentum = optimizer.state[weight]["momentum_buffer"] = torch.arange(2.0**24, device="cuda")
    (snapshot := StateSnapshot()).save_state(MutableStateWalker().visit_roots([optimizer]))
    defragment_state([optimizer], snapshot)
    segments = [each for each in torch.cuda.memory_snapshot() if each["total_size"] == 2**30]
    assert not segments and torch.equal(momentum.cpu(), torch.arange(2.0**24))
