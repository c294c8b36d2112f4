import pytest
import torch

from wincore_nb._torch import private_api
from wincore_nb.benchmarking.timer import select_device, time_consecutive_calls


@pytest.mark.parametrize("device_type", ["cuda", "xpu"])
@pytest.mark.parametrize(("used_indices", "expected"), [({1}, [1]), ({1, 2}, [1, 2])])
def test_timer_waits_for_exactly_the_gpus_in_use(device_type, used_indices, expected, monkeypatch):
    backend, events = getattr(torch, device_type), []
    monkeypatch.setattr(backend, "device_count", lambda: 3)
    monkeypatch.setattr(backend, "memory_allocated", lambda index: 512 * (index in used_indices))
    monkeypatch.setattr(backend, "is_initialized", lambda: True)
    monkeypatch.setattr(private_api, "has_primary_context", used_indices.__contains__, raising=False)
    monkeypatch.setattr(backend, "synchronize", lambda device: events.append(device.index))
    time_consecutive_calls(lambda: events.append("call"), torch.device(device_type, 1), 1)
    assert events == [*expected, "call", *expected]


@pytest.mark.gpu
def test_selected_device_is_current_and_then_restored():
    previous_index, last_index = torch.cuda.current_device(), torch.cuda.device_count() - 1
    with select_device(torch.device("cuda", last_index)):
        assert torch.cuda.current_device() == last_index
    assert torch.cuda.current_device() == previous_index
