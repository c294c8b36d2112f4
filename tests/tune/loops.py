"""Small notebook-style training loops, and a fingerprint of the state that a search must not change."""

import itertools
import random

import numpy as np
import torch

import wincore_nb as wc

IMPORTS = """
import random, time, numpy as np, torch, torch.nn.functional as F, wincore_nb as wc
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0); random.seed(0); np.random.seed(0)
"""
CONVOLUTIONS = """
def block():
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())

net = nn.Sequential(nn.Conv2d(3, 8, 3), block(), block(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 4))
net.to(device)
opt = torch.optim.AdamW(net.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
data = TensorDataset(torch.randn(44, 3, 6, 6), torch.randint(4, (44,)))
batches = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
losses, count = [], 0
average = {name: p.detach().clone() for name, p in net.named_parameters()}
noise = np.random.default_rng(0)

def train(x, y):
    global count
    count += 1
    opt.zero_grad()
    shift = 1e-3 * (random.random() + np.random.rand() + noise.random())
    loss = F.cross_entropy(net(x.to(device) + shift), y.to(device))
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    opt.step()
    schedule.step()
    for name, p in net.named_parameters():
        average[name].lerp_(p.detach(), 0.1)
    losses.append(loss.item())
    return loss
"""
ATTENTION = """
layers = [nn.TransformerEncoderLayer(128, 2, 64, batch_first=True) for _ in range(2)]
net = nn.Sequential(*layers, nn.Linear(128, 4)).to(device)
opt = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
batches = DataLoader(TensorDataset(torch.randn(32, 16, 128), torch.randint(4, (32,))), 4)

def train(x, y):
    loss = F.cross_entropy(net(x.to(device)).mean(1), y.to(device))
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss
"""


class _FakeClock:
    """Pickles as a constant, so that a dataset that advances it does not count as modified."""

    def __init__(self):
        self.milliseconds = itertools.count()

    def __reduce__(self):
        return _FakeClock, ()


_clock = _FakeClock()


def advance_clock(milliseconds):
    """Advance the fake clock, so that the cost of a step does not depend on the machine."""
    return next(itertools.islice(_clock.milliseconds, milliseconds, None))


def read_fake_clock():
    return advance_clock(4) / 1000


def build_namespace(source, device="cpu"):
    variables = {"__name__": "__main__", "device": device, "advance_clock": advance_clock}
    exec(IMPORTS + source, variables)
    return variables


def run_search(variables, budget_s=600.0, **options):
    arguments = (variables[name] for name in ("train", "net", "batches"))
    return wc.tune.search(*arguments, budget_s, variables=variables, progress=False, **options)


def train_epoch(variables):
    return [variables["train"](*batch).item() for batch in variables["batches"]]


def _fingerprint_value(value):
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return id(value), value.to_dense().tolist()
    if isinstance(value, torch.Tensor):
        identity = id(value), value.data_ptr(), value.stride(), value.dtype, value.device, value.requires_grad
        return identity, value.tolist(), _fingerprint_value(value.grad) if value.is_leaf else None
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return [
            (key if isinstance(key, str) else id(key), _fingerprint_value(item))
            for key, item in value.items()
        ]
    if isinstance(value, list | tuple):
        return [_fingerprint_value(item) for item in value]
    if isinstance(
        value,
        torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler,
    ):
        return id(value), _fingerprint_value(vars(value))
    return value if isinstance(value, int | float | str | None) else id(value)


def compute_fingerprint(variables):
    backends = torch.backends
    generator = getattr(variables["batches"], "generator", None)
    return {
        **{name: _fingerprint_value(value) for name, value in variables.items() if not name.startswith("__")},
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "torch random": [torch.get_rng_state().tolist(), generator and generator.get_state().tolist()],
        "cuda random": torch.cuda.is_available() and torch.cuda.get_rng_state().tolist(),
        "flags": (
            torch.get_float32_matmul_precision(),
            hasattr(backends.cudnn, "conv")
            and (backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision),
            backends.cudnn.benchmark,
            backends.cudnn.deterministic,
            backends.cudnn.allow_tf32,
            backends.cuda.flash_sdp_enabled(),
            backends.cuda.cudnn_sdp_enabled(),
            torch.is_grad_enabled(),
            torch.autograd.is_multithreading_enabled(),
            torch.is_autocast_enabled("cuda"),
            torch.cuda.is_available()
            and (torch.cuda.get_sync_debug_mode(), torch.cuda.get_per_process_memory_fraction()),
        ),
        "patches": (torch.autograd.backward, torch.Tensor.item, torch.save, torch.fx.Graph.create_node),
        "hooks": len(torch.optim.Optimizer.profile_hook_step.__globals__["_global_optimizer_pre_hooks"]),
    }
