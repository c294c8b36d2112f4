"""`prefetch_loss`, with which `loss.item()` does not wait for the backward pass."""

import pytest
import torch

import wincore_nb as wc
from tests.tune.cells import DEFINITIONS, INLINE, tune_cell
from tests.tune.loops import ATTENTION, CONVOLUTIONS, build_namespace, run_search, train_epoch
from wincore_nb.tune.loss_prefetch import count_prefetched_reads

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def restore_torch():
    yield
    wc.tune.prefetch_loss(enabled=False)


def test_repeated_calls_are_undone_by_one():
    originals = torch.autograd.backward, torch.Tensor.item
    wc.tune.prefetch_loss()
    wc.tune.prefetch_loss()
    assert torch.Tensor.item is not originals[1]
    wc.tune.prefetch_loss(enabled=False)
    assert (torch.autograd.backward, torch.Tensor.item) == originals


@pytest.mark.parametrize("device", DEVICES)
def test_training_reads_the_same_losses(device):
    expected, start_count = train_epoch(build_namespace(ATTENTION, device)), count_prefetched_reads()
    wc.tune.prefetch_loss()
    assert train_epoch(build_namespace(ATTENTION, device)) == pytest.approx(expected, rel=1e-3)
    assert count_prefetched_reads() - start_count == (len(expected) if device == "cuda" else 0)


@pytest.mark.parametrize("device", DEVICES)
def test_modified_and_earlier_losses_have_their_own_values(device):
    wc.tune.prefetch_loss()
    weight = torch.ones((), device=device, requires_grad=True)
    (first := 2 * weight).backward()
    (second := 3 * weight).backward()
    assert (first.item(), second.item()) == (2, 3)
    second.detach().mul_(2)
    assert second.item() == 6 and not vars(second)


@pytest.mark.gpu
def test_item_returns_while_later_kernels_run():
    wc.tune.prefetch_loss()
    (loss := 2 * torch.ones((), device="cuda", requires_grad=True)).backward()
    torch.cuda._sleep(4 * 10**9)
    assert loss.item() == 2 and not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "reads_loss"), [(CONVOLUTIONS, True), (ATTENTION, False)], ids=["item", "none"]
)
def test_search_tries_it_only_if_the_loop_reads_its_loss(source, reads_loss):
    item = torch.Tensor.item
    trial = run_search(build_namespace(source, "cuda"), only=["loss_prefetch"])["loss_prefetch"]
    assert (trial.speedup is not None) == reads_loss and torch.Tensor.item is item, trial


@pytest.mark.gpu
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_loop_that_may_rely_on_item_to_finish_a_copy_gets_no_prefetch(is_asynchronous):
    statement = f"        bias = net[0].bias.detach().to('cpu', non_blocking={is_asynchronous})\n"
    source = INLINE.replace("        losses.append", statement + "        losses.append")
    trial = tune_cell(source, build_namespace(DEFINITIONS, "cuda"), ["loss_prefetch"])["loss_prefetch"]
    assert ("non_blocking" in trial.reason) == is_asynchronous == (trial.speedup is None)
