import json
import multiprocessing
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import wincore_nb as wc
from wincore_nb._utils.polling import wait_until


def create_local_dataset(extra=None):
    class Squares(torch.utils.data.Dataset):  # as unreachable by import as a class from a cell
        def __init__(self):
            self.values, self.extra = torch.arange(10), extra

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.values[index] ** 2

    return Squares()


@pytest.mark.slow
def test_spawned_workers_receive_local_code_and_preserve_order():
    def create_shuffled_loader():
        options = {
            "generator": torch.Generator().manual_seed(3),
            "collate_fn": lambda rows: [int(r) for r in rows],
        }
        return DataLoader(create_local_dataset(), 4, shuffle=True, drop_last=True, **options)

    rebuilt = wc.memory.make_loader(create_shuffled_loader(), num_workers=1, multiprocessing_context="spawn")
    assert list(rebuilt) == list(create_shuffled_loader())
    assert wc.memory.make_loader(rebuilt, num_workers=0, batch_size=5).batch_size == 5


def test_unpicklable_value_is_named_before_workers_start():
    lock = threading.Lock()
    for options, path in [
        ({"dataset": create_local_dataset({"db": [lock]})}, r"dataset\.extra\['db'\]\[0\]"),
        ({"dataset": range(3), "collate_fn": lambda rows: lock}, "collate_fn uses lock"),
    ]:
        batches = wc.memory.make_loader(**options, num_workers=1, multiprocessing_context="spawn")
        with pytest.raises(TypeError, match=f"cannot be sent to a worker: {path} .*lock"):
            iter(batches)


@pytest.mark.slow
def test_unpicklable_batch_raises_without_hanging():
    batches = wc.memory.make_loader(range(3), num_workers=1, collate_fn=lambda rows: threading.Lock())
    with pytest.raises(TypeError, match="sent a batch back"):
        list(batches)


CELL = """
import dataclasses, torch, wincore_nb as wc
OFFSET = 10
def shift_index(index): return torch.tensor(index + OFFSET)
@dataclasses.dataclass
class Sample:
    x: torch.Tensor
class Samples(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, index): return Sample(shift_index(index))
samples = wc.memory.make_loader(Samples(), batch_size=None, num_workers=1, multiprocessing_context=METHOD)
assert [(type(sample), int(sample.x)) for sample in samples] == [(Sample, 10), (Sample, 11), (Sample, 12)]
"""


@pytest.mark.slow
@pytest.mark.windows
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_cell_classes_round_trip_under_every_start_method(method):
    """As in a notebook, code given with -c has no file that a worker could import."""
    subprocess.run([sys.executable, "-c", f"METHOD = {method!r}{CELL}"], check=True, timeout=120)


@pytest.mark.slow
def test_forkserver_workers_exit_when_kernel_is_killed():
    program = (
        "import json, time, wincore_nb as wc\n"
        "get_identity = lambda _: json.dumps(wc.hardware.get_process_identity())\n"
        "workers = wc.memory.make_loader(range(9), num_workers=1, collate_fn=get_identity)\n"
        "print(next(batches := iter(workers)), flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as kernel:
        worker = json.loads(kernel.stdout.readline())
        assert wc.hardware.is_process_running(worker)
        kernel.kill()
    wait_until(lambda: not wc.hardware.is_process_running(worker), 30)
    assert wc.hardware.is_process_running(worker) is False


def test_prefetcher_forwards_loader_attributes():
    loader = torch.utils.data.DataLoader(range(6), 2)
    nested = wc.memory.Prefetcher(wc.memory.Prefetcher(loader, "cpu"), "cpu")
    assert (nested.loader, nested.dataset, nested.batch_size, len(nested)) == (loader, range(6), 2, 3)
    assert len(rebuilt := wc.memory.make_loader(nested, batch_size=3)) == 2 and type(rebuilt) is type(nested)
