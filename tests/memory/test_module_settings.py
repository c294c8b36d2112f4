"""A worker's own import of a module either gets the parent's values, or is rejected."""

import importlib
import sys

import pytest

import wincore_nb as wc
from wincore_nb.memory import module_settings

SOURCE = """
import random, threading
import numpy as np, pandas as pd, torch

class Augmentation:
    def __init__(self):
        self.size, self.generator, self.lock = 1, random.Random(0), threading.Lock()

AUGMENTATION, CACHE, HANDLE = Augmentation(), {}, None
ARRAY, TENSOR, NAMES = np.zeros(999), torch.zeros(999), [f"name {index}" for index in range(999)]
FRAME = pd.DataFrame({"value": ARRAY, "name": NAMES})
OPTIONS = {"size": 1, "generator": random.Random(0)}

def collate(samples):
    return AUGMENTATION.size + OPTIONS["size"]
"""
NAMES = ["AUGMENTATION", "CACHE", "HANDLE", "ARRAY", "TENSOR", "NAMES", "FRAME", "OPTIONS"]


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "large_settings.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(module_settings, "_MAX_SETTING_BYTES", 1000)
    yield importlib.import_module("large_settings")
    del sys.modules["large_settings"]


def apply_to_new_import(module, statement):
    exec(statement, vars(module))
    settings = module_settings.read_module_settings((module.__name__, name) for name in NAMES)
    importlib.reload(module)
    module_settings.apply_module_settings(settings)
    module_settings.check_module_data(settings)


@pytest.mark.parametrize(
    "statement",
    ["ARRAY[-1] = 1", "TENSOR += 1", "NAMES.reverse()", "FRAME.loc[5, 'name'] = 'x'", "OPTIONS['size'] = 2"],
)
def test_changed_data_that_cannot_be_copied_is_rejected(module, statement):
    with pytest.raises(ValueError, match=rf"large_settings\.{statement[:5]}\w* has changed"):
        apply_to_new_import(module, statement)


def test_attributes_are_copied_and_lazy_state_is_accepted(module):
    statement = (
        "AUGMENTATION.size = 2; CACHE[0] = ARRAY; HANDLE = Augmentation(); OPTIONS['generator'].random()"
    )
    apply_to_new_import(module, statement)
    assert (module.AUGMENTATION.size, module.CACHE, module.HANDLE) == (2, {}, None)


@pytest.mark.slow
def test_spawned_worker_raises_at_first_batch(module):
    module.OPTIONS["size"] = 2
    loader = wc.memory.make_loader(
        range(1), collate_fn=module.collate, num_workers=1, multiprocessing_context="spawn"
    )
    with pytest.raises(ValueError, match="OPTIONS has changed"):
        list(loader)
