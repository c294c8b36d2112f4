"""Loader changes are not recommended for a loop that modifies its dataset after the observed steps."""

import sys
import textwrap

import pytest
import torch
from torch.utils.data import DataLoader

import wincore_nb as wc
from tests.tune.loops import build_namespace, run_search
from wincore_nb.tune.dataset_writes import may_loop_modify_dataset, may_step_modify_dataset

DEFINITIONS = """
import types
class Samples(torch.utils.data.Dataset):
    offset = 0
    def __init__(self):
        self.data, self.order, self.level, self.config = features[:40], list(range(40)), 1, config
        self.weights, self.names = weights, ["a", "b"]
    def __len__(self): return len(self.order)
    def __getitem__(self, index):
        scale = self.level * self.config.scale * self.weights[index]
        return self.data[self.order[index]] * scale + self.offset + noise_level
    def set_level(self, level): self.level = level
    def describe_level(self): return f"{self.level} {self.names[0]}"
    def advance_level(self): self.set_level(self.level + 1)
class Miner:
    def __init__(self, source): self.source = source
    def __call__(self): self.source.order.reverse()
@torch.no_grad()
def mine_examples(values, count=1): values[:count] = 0
def evaluate(model, loader):
    totals = {"count": 0}
    for x in loader: totals["count"] += len(x)
    return totals["count"] / len(loader.dataset)
features, weights, noise_level = torch.ones(48, 4), np.ones(40), 0
config, history = types.SimpleNamespace(scale=1), {"loss": []}
data, net = Samples(), nn.Linear(4, 1)
miner, datasets = Miner(data), {"train": data}
opt, batches = torch.optim.SGD(net.parameters(), 0.01), DataLoader(data, 4)
"""
WRITES = [
    "data.level = 2",
    "data.level += 1",
    "batches.dataset.advance_level()",
    "datasets['train'].set_level(3)",
    "data.order[step if step else 0] = 1",
    "data.order.sort()",
    "features[0].mul_(2)",
    "features.view(-1)[3] = 0",
    "weights[[1, 2]] *= 2",
    "alias = data.weights; alias *= 2",
    "mine_examples(data.weights)",
    "mine_examples(count=2, values=weights)",
    "miner()",
    "Miner(data)()",
    "random.shuffle(data.order)",
    "np.random.shuffle(weights)",
    "setattr(data, 'level', 2)",
    "config.scale = 2",
    "Samples.offset = 2",
    "noise_level = 0.1",
    "for each in datasets.values(): each.level = 2",
]
READS = [
    "print(len(data), data.describe_level(), data.names[0], config.scale)",
    "history['loss'].append(evaluate(net, batches))",
    "history['last'] = net(features).sum()",
    "sample = data[0].clone(); sample[0] = 1",
    "for p in net.parameters(): p.data.mul_(0.9)",
    "opt.param_groups[0]['lr'] *= 0.1",
    "mine_examples(np.ones(3))",
    "level = data.level; level += 1",
]
LOOPS = [
    "for epoch in range(1):\n    data.set_level(epoch)\n    for step, x in enumerate(batches):\n"
    "        for _ in range(1): inspect_frame()\n        if step == 1000:\n            {}\n        break",
    "data.level, step = 1, 0\nwhile step < 1:\n    step += 1\n    inspect_frame()\n"
    "    if step == 1000:\n        {}\ndata.level = 1",
]


@pytest.mark.parametrize("statement", WRITES + READS)
def test_late_write_is_found_in_each_kind_of_loop(statement):
    variables, results = build_namespace(DEFINITIONS), []
    loader = variables["batches"]
    variables["inspect_frame"] = lambda: results.append(may_loop_modify_dataset([sys._getframe(1)], loader))
    for loop in LOOPS:
        source = loop.format(statement).replace("        break", "        if step >= 0: break")
        function = f"def fit():\n    global noise_level\n{textwrap.indent(source, '    ')}\nfit()"
        for each in (function, source):
            exec(compile(each, "<cell>", "exec"), variables)
    exec(f"def train(step):\n    global noise_level\n    if step == 1000:\n        {statement}", variables)
    results.append(may_step_modify_dataset(variables["train"], loader))
    assert results == [statement in WRITES] * 5


@pytest.mark.parametrize(("statement", "expected"), [("data.level = 2", True), ("pass", False)])
def test_batch_loop_is_found_behind_a_progress_bar_and_around_an_inner_loop(statement, expected):
    variables, results = build_namespace(DEFINITIONS), []
    loader = variables["batches"]
    variables["inspect_frame"] = lambda: results.append(may_loop_modify_dataset([sys._getframe(1)], loader))
    source = f"""
from tqdm import tqdm
trainer = types.SimpleNamespace(loader=batches, optimizers=[opt])
for epoch in range(1):
    data.set_level(epoch)
    progress = tqdm(enumerate(trainer.loader), disable=True)
    for step, x in progress:
        for each in trainer.optimizers:
            inspect_frame()
        if step == 1000: {statement}
"""
    exec(compile(source, "<cell>", "exec"), variables)
    assert set(results) == {expected}


@pytest.mark.slow
@pytest.mark.parametrize("is_curriculum", [True, False])
def test_search_skips_loader_changes_only_for_a_curriculum(is_curriculum):
    source = f"""{DEFINITIONS}
def train(x):
    net(x).sum().backward(); opt.step(); opt.zero_grad()
    history["loss"].append(0)
    if len(history["loss"]) == 1000: data.{"advance_level" if is_curriculum else "describe_level"}()
def fit():
    for epoch in range(200):
        data.set_level(1)
        for x in batches: train(x)
"""
    variables = build_namespace("")
    exec(compile(source, "<cell>", "exec"), variables)
    only = ["resident", "workers"] if is_curriculum else ["resident"]
    reports = (
        run_search(variables, only=only),
        wc.tune_training(variables["fit"], 600, only=only, progress=False),
    )
    for report in reports:
        assert all(("modifies the dataset" in report[kind].reason) == is_curriculum for kind in only)


@pytest.mark.parametrize(
    "statement",
    [
        "data.advance_level()",
        "weights[:] = 2",
        "features.mul_(2)",
        "config.scale = 3",
        "noise_level = 1",
        "Samples.offset = 1",
    ],
)
def test_resident_loader_follows_a_change_during_an_epoch(statement):
    def load_epoch(wrap):
        variables, loaded = build_namespace(DEFINITIONS), []
        for batch in wrap(DataLoader(variables["data"], 10)):
            loaded.append(batch)
            if len(loaded) == 2:
                exec(statement, variables)
        return torch.stack(loaded)

    expected = load_epoch(iter)
    assert not expected[0].equal(expected[-1])
    assert load_epoch(lambda loader: wc.tune.ResidentLoader(loader, "cpu")).equal(expected)


@pytest.mark.parametrize(("hook", "expected"), [("on_step_end", True), ("on_epoch_end", False)])
def test_write_in_a_callback_of_a_library_loop_is_found(hook, expected):
    trainer_source = (
        "class Trainer:\n    def fit(self, inspect_frame):\n"
        "        for _ in range(1): result = inspect_frame()\n        return result"
    )
    variables = build_namespace(f"{DEFINITIONS}class Callback:\n    def {hook}(self): data.level = 2")
    exec(compile(trainer_source, "site-packages/trainer.py", "exec"), variables)
    trainer = variables["Trainer"]()
    trainer.callbacks = [variables["Callback"]()]
    assert trainer.fit(lambda: may_loop_modify_dataset([sys._getframe(1)], variables["batches"])) == expected
