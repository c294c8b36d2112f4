"""Compares the peak VRAM and the epoch time that `%%check` predicts with those of a full run.

    python -m benchmarks.check_predictions [cnn] [transformer] [mlp] [slow_loader]

The target for the peak is 10%. It needs a CUDA GPU.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wincore_nb as wc


class SlowDataset(TensorDataset):
    def __getitem__(self, index):
        time.sleep(1e-3)
        return super().__getitem__(index)


def create_cnn_task():
    stages = [nn.Sequential(nn.Conv2d(96, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU()) for _ in range(6)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)
    dataset = TensorDataset(torch.randn(8192, 3, 64, 64), torch.randint(10, (8192,)))
    return nn.Sequential(nn.Conv2d(3, 96, 3), *stages, *head), DataLoader(dataset, 128, shuffle=True)


def create_transformer_task():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Flatten(), nn.Linear(256 * 256, 4))
    dataset = TensorDataset(torch.randint(1000, (3200, 256)), torch.randint(4, (3200,)))
    return model, DataLoader(dataset, 64, shuffle=True)


def create_mlp_task(dataset_type=TensorDataset, sample_count=32_768, worker_count=0):
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    dataset = dataset_type(torch.randn(sample_count, 64), torch.randint(10, (sample_count,)))
    return model, DataLoader(dataset, 64, shuffle=True, num_workers=worker_count)


TASKS = {
    "cnn": create_cnn_task,
    "transformer": create_transformer_task,
    "mlp": create_mlp_task,
    "slow_loader": lambda: create_mlp_task(SlowDataset, 6400, 4),
}


def compare_predictions(name, budget_s=10.0):
    wc.memory.free()
    model, loader = TASKS[name]()
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def train_epoch():
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x.cuda()), y.cuda()).backward()
            optimizer.step()

    report = wc.check_training(train_epoch, budget_s, quiet=True)
    wc.memory.free()
    torch.cuda.reset_peak_memory_stats()
    started_s = time.perf_counter()
    train_epoch()
    torch.cuda.synchronize()
    epoch_s, peak_bytes = time.perf_counter() - started_s, torch.cuda.max_memory_allocated()
    peak_error, time_error = report.peak_memory_bytes / peak_bytes - 1, report.epoch_time_s / epoch_s - 1
    print(f"{name}: peak {peak_bytes / 2**20:.0f} MiB, predicted {peak_error:+.1%}", end="; ")
    print(f"epoch {epoch_s:.2f} s, predicted {time_error:+.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    for name in parser.parse_args().tasks:
        compare_predictions(name)


if __name__ == "__main__":
    main()
