import pytest
import torch


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)
