import gc

import pytest

from tests.inference.generation.models import build_tiny_model


@pytest.fixture(scope="module")
def frozen_heap():
    """Freeze the heap, because transformers runs a slow garbage collection when a paged manager stops."""
    build_tiny_model()
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
