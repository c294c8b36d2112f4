"""A training cell, and helpers that tune a cell and paste the resulting code into it."""

import linecache
import textwrap
from itertools import count
from types import FunctionType

import wincore_nb as wc
from wincore_nb.tune import candidates

_cell_numbers = count()
# On the tests' clock, an update costs 40 ms unless the optimizer is fused, and 10 ms if it is.
DEFINITIONS = """
X, Y = torch.randn(48, 4), torch.randint(2, (48,))
data = TensorDataset(X, Y)
batches = DataLoader(data, 4, shuffle=True)

def create_model():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2)).to(device)

def spend_time(optimizer):
    advance_clock(10 if optimizer.defaults["fused"] else 40)

net = create_model()
opt = torch.optim.AdamW(net.parameters(), 0.01)
losses = []
"""
INLINE = """
for epoch in range(2):
    for x, y in batches:
        loss = F.cross_entropy(net(x.to(device)), y.to(device))
        loss.backward()
        opt.step()
        opt.zero_grad()
        spend_time(opt)
        losses.append(loss.item())
"""


def create_cell(source, variables):
    filename = f"<ipython-input-tune-{next(_cell_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    return FunctionType(compile(source, filename, "exec"), variables)


def tune_cell(source, variables, only=("fused",), **options):
    return wc.tune_training(create_cell(source, variables), 600, only=only, progress=False, **options)


def paste_code(source, report):
    lines = source.splitlines()
    for section in sorted(report.sections, key=lambda section: -section.point.first_line):
        line = lines[index := section.point.first_line - 1]
        lines.insert(index, textwrap.indent(section.code, line.removesuffix(line.lstrip())))
    return "\n".join(lines)


def propose_only(monkeypatch, change):
    monkeypatch.setitem(candidates.CANDIDATE_GENERATORS, change.kind, (change.label, lambda *_: [change]))
