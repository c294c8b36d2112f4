"""The cases that watch, guard, check and tune a loop with validation, and that watch a sweep."""

from pathlib import Path
from textwrap import indent

from benchmarks.scale.timing import SHELL, print_timings

SETUP = """import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
class Block(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)
def build_model():
    blocks = [Block(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range({blocks})]
    return nn.Sequential(nn.Linear({features}, 16), *blocks, nn.Linear(16, {classes}))
def build_loader(count, **options):
    inputs = torch.randn(count, {features})
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), {batch_size}, **options)
train_loader, val_loader = build_loader({samples}, shuffle=True), build_loader({val_samples})
model, criterion = build_model(), nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
"""
LOOP = """for epoch in range({epochs}):
    model.train()
    for x, y in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        val_loss = sum(criterion(model(x), y).item() for x, y in val_loader) / len(val_loader)
"""
SWEEP = """for trial in range({trials}):
    model = build_model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3 * (1 + trial / 100))
"""
USUAL_SIZES = {
    "blocks": 4,
    "features": 16,
    "classes": 10,
    "samples": 320,
    "val_samples": 64,
    "batch_size": 32,
    "epochs": 3,
    "cell_lines": 0,
}
# Each large input grows mainly along one dimension.
SIZES_BY_LABEL = {
    "usual": {},
    "50 blocks": {"blocks": 50},
    "500 blocks": {"blocks": 500},
    "150,000 features": {"features": 150_000},
    "200,000 classes": {"classes": 200_000},
    "100,000 samples": {"samples": 100_000, "batch_size": 512, "epochs": 1},
    "50,000 validation samples": {"val_samples": 50_000, "batch_size": 256},
    "500 epochs": {"samples": 64, "blocks": 1, "epochs": 500},
    "a cell of 2,000 lines": {"cell_lines": 2000},
}


def prepare_loop(sizes):
    """Create the model and the loaders, write the whole program to train.py, and return the loop's code."""
    setup = SETUP.format(**sizes)
    statements = [f"value_{index} = max({index}, len(val_loader))\n" for index in range(sizes["cell_lines"])]
    loop = "".join(statements) + LOOP.format(**sizes)
    SHELL.run_cell(f"{setup}def train():\n{indent(loop, '    ')}").raise_error()
    Path("train.py").write_text(setup + loop)
    return loop


def time_loops():
    for label, sizes in SIZES_BY_LABEL.items():
        loop = prepare_loop(USUAL_SIZES | sizes)
        print_timings(f"bare, {label}", loop, "train()")
        print_timings(f"watched, {label}", "%%watch\n" + loop, "with wc.watch(): train()", "run train.py")
        guarded_call = "with wc.watch(guard=True): train()"
        print_timings(f"guarded, {label}", "%%watch --guard\n" + loop, guarded_call, "run --guard train.py")
        print_timings(f"checked, {label}", "%%check\n" + loop, "wc.check_training(train)", "check train.py")
        print_timings(
            f"tuned, {label}",
            "%%tune --only fused\n" + loop,
            "wc.tune_training(train, only=['fused'])",
            "tune --only fused train.py",
        )


def time_sweeps():
    loop = indent(prepare_loop(USUAL_SIZES | {"blocks": 1, "epochs": 2}), "    ")
    for trials in (30, 300):
        sweep, size = SWEEP.format(trials=trials) + loop, f", {trials} trials"
        print_timings("a bare sweep" + size, sweep)
        name = f"sweep-{trials}"
        print_timings("a watched sweep" + size, f"%%watch --name {name}\n{sweep}", is_required=True)
        print_timings("opening" + size, f"%runs {name}", f"wc.load_run({name!r})", f"report {name}")
        print_timings("comparing" + size, f"%compare {name}", f"wc.compare({name!r})", f"compare {name}")
        print_timings(
            "every trial's frame" + size, call=f"[t.to_frame() for t in wc.load_run({name!r}).trials]"
        )


def time_metrics():
    prepare_loop(USUAL_SIZES | {"blocks": 1})
    for count in (20, 200):
        loop = (
            LOOP.format(epochs=100)
            + f"    run.log({{f'metric_{{i}}': val_loss + i for i in range({count})}})"
        )
        size, name = f", {count} metrics in 100 epochs", f"metrics-{count}"
        print_timings("logging" + size, f"%%watch --as run --name {name}\n{loop}", is_required=True)
        print_timings(
            "opening" + size, f"%runs {name}", f"wc.load_run({name!r}).metric_frame()", f"report {name}"
        )
