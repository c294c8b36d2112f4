"""The peak VRAM and the epoch time that `check_training` predicts, against a full run on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wincore_nb as wc

pytestmark = pytest.mark.gpu


def create_convolutional_task():
    layers = [nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )
    return model, TensorDataset(torch.randn(4096, 3, 48, 48), torch.randint(10, (4096,)))


def create_wide_task():
    """Most of its peak is weights, gradients and optimizer state."""
    model = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.Linear(4096, 10))
    return model, TensorDataset(torch.randn(8192, 64), torch.randint(10, (8192,)))


def create_loop(model, dataset, validation_batch_size):
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    loader, validation_loader = (
        DataLoader(dataset, 64, shuffle=True),
        DataLoader(dataset, validation_batch_size),
    )

    def run_training_loop():
        for _ in range(2):
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x.cuda()), y.cuda()).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                for x, _ in validation_loader:
                    model(x.cuda())

    return run_training_loop


@pytest.mark.parametrize("validation_batch_size", [64, 1024])
@pytest.mark.parametrize("create_task", [create_convolutional_task, create_wide_task])
def test_predicted_peak_is_that_of_full_run(create_task, validation_batch_size):
    wc.memory.free()
    run_training_loop = create_loop(*create_task(), validation_batch_size)
    report = wc.check_training(run_training_loop, 2, quiet=True)
    wc.memory.free()
    torch.cuda.reset_peak_memory_stats()
    run_training_loop()
    assert report.peak_memory_bytes == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.1)
    assert not [each for each in report.checks if "step raised" in each.reason] and report.learning_rate_range


def test_predicted_epoch_time_includes_queued_gpu_work():
    """A busy machine can only lengthen a step, so the GPU's own cycle count gives a lower bound."""
    model, cycle_count, max_clock_hz = nn.Linear(64, 10), 30_000_000, 3.5e9
    model.register_forward_hook(lambda *_: torch.cuda._sleep(cycle_count))
    dataset = TensorDataset(torch.randn(6400, 64), torch.randint(10, (6400,)))
    report = wc.check_training(create_loop(model, dataset, 6400), 1, quiet=True)
    assert report.epoch_time_s > 100 * cycle_count / max_clock_hz
