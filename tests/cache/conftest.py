import math
from functools import partial
from pathlib import Path

import pytest

from tests.cache.file_datasets import define_dataset
from tests.io.conftest import start_script  # noqa: F401
from wincore_nb.cache import DiskCache, dependencies


@pytest.fixture
def open_cache(tmp_path, monkeypatch):
    """Return a factory of caches in one directory, and close them after the test."""
    opened = []
    # Hit counts must not depend on the speed of the machine.
    monkeypatch.setattr(dependencies, "_MIN_CHECK_BUDGET_S", math.inf)

    def create_cache(max_bytes=2**30, **options):
        opened.append(DiskCache(tmp_path / "cache", max_bytes, **options))
        return opened[-1]

    yield create_cache
    for cache in opened:
        cache.close()


@pytest.fixture
def cache(open_cache):
    return open_cache()


@pytest.fixture
def make_dataset(cache, tmp_path, monkeypatch):
    """Return a factory of datasets that are defined as in a notebook, in a directory that holds `data`."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    return partial(define_dataset, cache=cache)
