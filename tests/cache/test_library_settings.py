"""An entry depends on the library settings that the user's code changes."""

import linecache
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFile

from wincore_nb.cache import disk_cache, fingerprints, library_settings

LIBRARY = """
import types
SCALE = 1
_offset = 0
TABLE = {"factor": 1}
options = types.SimpleNamespace(sign=1)
def set_offset(offset):
    global _offset
    _offset = offset
def convert_value(value): return value
def compute_value(): return convert_value(SCALE * TABLE["factor"] * options.sign + _offset)
"""


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """Replace the process-wide list of settings, so that no test sees those of another."""
    settings = library_settings.LibrarySettings()
    for module in (disk_cache, fingerprints):
        monkeypatch.setattr(module, "library_settings", settings)
    return settings


@pytest.fixture
def library(tmp_path, monkeypatch):
    (directory := tmp_path / "site-packages").mkdir()
    (directory / "scaling_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(directory)
    yield __import__("scaling_library")
    del sys.modules["scaling_library"]


def run_cell(statement, monkeypatch):
    source = f"import scaling_library\n{statement}"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, [source], "<cell>"))
    monkeypatch.setattr(fingerprints.library_settings, "_search_version", None)
    exec(source, {})


@pytest.mark.parametrize(
    ("target", "change"),
    [
        ("", ".SCALE = 2"),
        ("", ".SCALE += 1"),
        ("", ".TABLE['factor'] = 2"),
        ("", ".TABLE.update(factor=2)"),
        ("", ".options.sign = 2"),
        ("", ".set_offset(1)"),
        ("", ".convert_value = lambda value: 2 * value"),
        ("setattr(", ", 'SCALE', 2)"),
    ],
)
def test_changed_setting_is_recomputed(cache, library, monkeypatch, target, change):
    def load_twice():
        return [cache.get_or_compute(0, lambda: library.compute_value()) for _ in range(2)]

    assert load_twice() == [1, 1]
    run_cell(f"{target}scaling_library{change}", monkeypatch)
    assert load_twice() == [2, 2] and cache.stats.hits == 2


@pytest.mark.slow
def test_assignment_in_a_notebook_cell_is_found(cache, library):
    cells = [
        "import scaling_library as scaling, wincore_nb as wc",
        f"cache = wc.cache.DiskCache({str(cache.directory)!r}, 2**20)",
        "load = lambda: print(cache.get_or_compute(0, scaling.compute_value))",
        *("load()", "scaling.SCALE = 2", "load()", "scaling.SCALE = 1", "load()"),
    ]
    script = (
        "import sys; from IPython import InteractiveShell; sys.path.append(sys.argv[1])\n"
        "for cell in sys.stdin: InteractiveShell.instance().run_cell(cell, silent=True).raise_error()"
    )
    command = [sys.executable, "-c", script, Path(library.__file__).parent]
    assert subprocess.check_output(command, input="\n".join(cells), text=True).split() == ["1", "2", "1"]
    assert cache.stats.hits == 1


def test_pickled_cache_gives_a_worker_the_settings_of_cells(cache, library, monkeypatch):
    run_cell("scaling_library.SCALE = 2", monkeypatch)
    pickled = pickle.dumps(cache)
    monkeypatch.setattr(disk_cache, "library_settings", worker_settings := library_settings.LibrarySettings())
    pickle.loads(pickled).close()
    assert ("scaling_library", "SCALE") in worker_settings.paths


def test_truncated_image_is_not_served_after_the_setting_is_reverted(cache, tmp_path, monkeypatch):
    path = tmp_path / "image.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:2000])

    def load_image():
        with Image.open(path) as image:
            return image.copy()

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert cache.get_or_compute(0, load_image).size == (64, 64)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    with pytest.raises(OSError, match="truncated"):
        cache.get_or_compute(0, load_image)


def test_display_option_keeps_entries(cache):
    for width in (33, pd.options.display.width):
        pd.options.display.width = width
        cache.get_or_compute(0, int)
    assert cache.stats.hits == 1


def test_matmul_precision_invalidates_only_entries_that_reach_weights(cache):
    weight, matmul = torch.nn.Parameter(torch.ones(2, 2), requires_grad=False), torch.backends.cuda.matmul
    original = matmul.fp32_precision
    try:
        for matmul.fp32_precision in ("ieee", "tf32"):
            cache.get_or_compute(0, lambda: weight @ weight)
            cache.get_or_compute(0, int)
    finally:
        matmul.fp32_precision = original
    assert (cache.stats.misses, cache.stats.hits) == (3, 1)


@pytest.mark.slow
def test_default_value_in_another_process_is_a_hit(cache):
    """This module assigns the setting, and the script does not."""
    script = (
        "import sys; from wincore_nb.cache import DiskCache; "
        "DiskCache(sys.argv[1], 2**30).get_or_compute(0, int)"
    )
    subprocess.run([sys.executable, "-c", script, cache.directory], check=True)
    cache.get_or_compute(0, int)
    assert cache.stats.hits == 1
