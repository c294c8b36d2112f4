"""`duplicate_samples`, across steps, workers and ranks."""

import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from tests.diagnostics.probes.data.programs import CODES, assert_cause_is_reported, train_classifier
from tests.diagnostics.probes.silent_bug_programs import (
    assert_only_bug_is_reported,
    create_classifier,
    create_samples,
    create_step,
    find_marked_source,
)
from wincore_nb.diagnostics.probes.data.fingerprints import hash_rows, subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import convert_to_array
from wincore_nb.diagnostics.probes.data.worker_seeds import find_shared_generator, has_constant_worker_seed


def restart_loader_at_each_step(is_buggy, device):
    loader = DataLoader(TensorDataset(*create_samples()), 32, shuffle=not is_buggy)
    train_classifier((next(iter(loader)) for _ in range(10)), device=device)


def ignore_fetched_batch(is_buggy, device):
    loader = DataLoader(TensorDataset(*create_samples(320)), 32, shuffle=True)
    first_batch = next(iter(loader))
    train_classifier((first_batch if is_buggy else batch for batch in loader), device=device)


def reseed_at_each_step(is_buggy, device):
    inputs, labels = (tensor.to(device) for tensor in create_samples())
    take_step = create_step(create_classifier(device=device))
    for step in range(10):
        indices = torch.randint(256, (32,), generator=torch.Generator().manual_seed(0 if is_buggy else step))
        take_step(inputs[indices], labels[indices])


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (restart_loader_at_each_step, "loader_restarted"),
        (ignore_fetched_batch, "same_loader_batch"),
        (reseed_at_each_step, "same_slice"),
    ],
)
def test_bug_is_reported(program, cause, device):
    assert_cause_is_reported(program, "duplicate_samples", cause, device)


class SampleStream(IterableDataset):
    def __init__(self, is_sharded):
        self.samples, self.is_sharded = list(zip(*create_samples(64), strict=True)), is_sharded

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        shard = slice(worker.id, None, worker.num_workers) if self.is_sharded else slice(None)
        return iter(self.samples[shard])  # fault


@pytest.mark.slow
def test_workers_of_unsharded_iterable_dataset_are_reported():
    def read_stream(is_buggy):
        train_classifier(DataLoader(SampleStream(not is_buggy), 16, num_workers=2))

    issue = assert_only_bug_is_reported(read_stream, CODES, "duplicate_samples")
    assert (issue.data["cause"], issue.data["worker_count"]) == ("unsharded_iterable", 2)
    assert issue.data["source"] == find_marked_source(SampleStream)


class NoisyDataset(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.draw_noise()

    def draw_noise(self):
        return self.rng.normal()


class ReseedingDataset(NoisyDataset):
    def __getitem__(self, index):
        self.rng = np.random.default_rng(index)
        return self.draw_noise()


class PrecomputedDataset(NoisyDataset):
    def __getitem__(self, index):
        return index


def test_shared_generator_is_found_only_if_samples_draw_from_it():
    assert find_shared_generator(Subset(NoisyDataset(), [0])) == "rng"
    assert find_shared_generator(ReseedingDataset()) is None
    assert find_shared_generator(PrecomputedDataset()) is None


class OptionalNoiseDataset(NoisyDataset):
    def __init__(self, is_training, scale):
        super().__init__()
        self.is_training, self.scale = is_training, scale

    def __getitem__(self, index):
        if not self.is_training:
            return index
        for _ in range(2):
            index += 0 if self.scale is None else self.draw_noise()
        return index


@pytest.mark.parametrize(
    ("is_training", "scale", "expected_name"), [(True, 0.1, "rng"), (False, 0.1, None), (True, None, None)]
)
def test_generator_in_a_disabled_branch_is_not_shared(is_training, scale, expected_name):
    assert find_shared_generator(OptionalNoiseDataset(is_training, scale)) == expected_name


def test_constant_worker_seed_is_told_from_a_seed_per_worker():
    assert has_constant_worker_seed(lambda worker_id: np.random.seed(42), NoisyDataset())
    assert not has_constant_worker_seed(lambda worker_id: np.random.seed(42), PrecomputedDataset())
    for worker_init_fn in (
        lambda worker_id: np.random.seed(42 + worker_id),
        lambda worker_id: np.random.seed(),
        lambda worker_id: np.random.seed(torch.initial_seed() % 2**32),
        lambda worker_id: random.seed(os.getpid()),
    ):
        assert not has_constant_worker_seed(worker_init_fn, NoisyDataset())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="gloo's all_reduce times out under Wine")
def test_ranks_that_train_on_the_same_samples_are_reported(tmp_path):
    script = f"""
        import sys, torch, wincore_nb as wc
        from tests.diagnostics.probes.silent_bug_programs import *
        rank = int(sys.argv[1])
        store_uri = {(tmp_path / "store").as_uri()!r}
        torch.distributed.init_process_group("gloo", store_uri, rank=rank, world_size=2)
        for seed in (0, rank):
            take_step = create_step(torch.nn.parallel.DistributedDataParallel(create_classifier()))
            with wc.watch(quiet=True) as run:
                for batch in slice_batches(*create_samples(seed=seed)):
                    take_step(*batch)
            print([issue.data["cause"] for issue in run.issues if issue.code == "duplicate_samples"])
        del take_step
        torch.distributed.destroy_process_group()
    """
    commands = [[sys.executable, "-c", textwrap.dedent(script), str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0].splitlines()[-2:] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == [["['same_on_ranks']", "[]"]] * 2


@given(st.lists(st.integers(1, 40), max_size=3), st.sampled_from([torch.float32, torch.bfloat16]))
def test_row_hash_is_independent_of_batch_and_memory_layout(sample_shape, dtype):
    def hash_tensor(tensor):
        return hash_rows([convert_to_array(view.contiguous()) for view in subsample_batch([tensor])]).tolist()

    batch = (torch.rand(4, *sample_shape) + torch.arange(0, 8, 2).view(4, *[1] * len(sample_shape))).to(dtype)
    hashes = hash_tensor(batch)
    assert len(set(hashes)) == 4
    assert hash_tensor(batch.transpose(0, -1).contiguous().transpose(0, -1)[1:3]) == hashes[1:3]
