"""Training programs whose memory is mostly activations, as a set-up and a loop."""

import linecache
from types import FunctionType

import pytest
import torch

import wincore_nb as wc
from tests.tune.loops import build_namespace
from wincore_nb.tune.recipe_injection import inject_sections

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOOP = """
for epoch in range(epoch_count):
    for x, y in batches:
        opt.zero_grad()
        loss = compute_loss(x.to(device), y.to(device))
        loss.backward()
        opt.step()
"""
NO_LOADER = """
data, targets = batches.dataset.tensors
for step in range(4 * epoch_count):
    rows = torch.randint(len(data), (12,))
    loss = compute_loss(data[rows].to(device), targets[rows].to(device))
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
RESIDUAL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(16, 5)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

net = Tagger().to(device)
opt = torch.optim.AdamW(net.parameters(), 1e-3)
labels = torch.randint(5, (64, 48 * scale))
labels[torch.arange(48 * scale) >= torch.randint(1, 48 * scale, (64, 1))] = -100
batches = DataLoader(TensorDataset(torch.randn(64, 48 * scale, 16), labels), 16)
compute_loss = lambda x, y: F.cross_entropy(net(x).transpose(1, 2), y)
"""
LANGUAGE = """
layers = [nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(2)]
net = nn.Sequential(nn.Embedding(600, 16), *layers, nn.Linear(16, 600)).to(device)
opt = torch.optim.AdamW(net.parameters(), 1e-3)
tokens = torch.randint(600, (48, 32 * scale + 1))
batches = DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), 12)
compute_loss = lambda x, y: F.cross_entropy(net(x).view(-1, 600), y.view(-1))
"""
BATCH_NORM = """
def build_stage(inputs):
    convolutions = nn.Conv2d(inputs, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    return nn.Sequential(convolutions[0], nn.BatchNorm2d(8), nn.GELU(), convolutions[1], nn.GELU())

class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.fourth = map(build_stage, (3, 8, 8, 8))
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.head(self.fourth(self.third(self.second(skip)) + skip))

net = Segmenter().to(device)
opt = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
images = torch.randn(48, 3, 16, 16 * scale)
batches = DataLoader(TensorDataset(images, (images[:, :1] > 0).float()), 12)
compute_loss = lambda x, y: F.binary_cross_entropy_with_logits(net(x), y)
"""


def build_program(setup, loop=LOOP, device="cpu", scale=1, epoch_count=1000):
    """Return the variables of `setup`, and `loop` as the function that `%%tune` would make of it."""
    variables = build_namespace(f"scale, epoch_count = {scale}, {epoch_count}\n{setup}", device)
    file = f"<ipython-input-1-{abs(hash(loop))}>"
    linecache.cache[file] = len(loop), None, loop.splitlines(keepends=True), file
    return variables, FunctionType(compile(loop, file, "exec"), variables)


def fit_program(train_fn, max_memory, skip=("amp", "compile"), **options):
    """Without mixed precision, which only some CPUs have, every machine tries the same recipes."""
    return wc.tune_training(train_fn, 600, max_memory=max_memory, skip=skip, progress=False, **options)


def measure_update(variables, train_fn):
    """Return the change in the weights of `net`."""
    before = torch.cat([each.detach().flatten() for each in variables["net"].parameters()])
    train_fn()
    return torch.cat([each.detach().flatten() for each in variables["net"].parameters()]) - before


def build_sgd_program(setup, loop=LOOP, **options):
    """Return a program of one epoch with plain SGD, whose update is proportional to the gradients."""
    return build_program(
        f"{setup}opt = torch.optim.SGD(net.parameters(), 0.01)", loop, epoch_count=1, **options
    )


def train_one_epoch(setup, loop, sections=(), **options):
    program = build_sgd_program(setup, loop, **options)
    with inject_sections(sections):
        return measure_update(*program)


def collect_gradients(model):
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return gradients


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
