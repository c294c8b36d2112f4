import pytest
import torch

from wincore_nb.precision.autocast import _set_tf32


@pytest.fixture(autouse=True)
def default_tf32_switches():
    yield
    _set_tf32(True)
    torch.set_float32_matmul_precision("highest")
