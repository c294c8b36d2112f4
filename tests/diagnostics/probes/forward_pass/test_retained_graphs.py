"""The check for an accumulated loss that keeps its autograd graph."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import wincore_nb as wc
from tests.diagnostics.probes.forward_pass.programs import create_mlp, select_issues


@pytest.mark.parametrize("is_detached", [False, True])
def test_accumulated_loss_is_reported_if_it_has_a_graph(is_detached):
    model, loss_total = create_mlp(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wc.watch() as run:
        for inputs in torch.randn(10, 32, 8):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
            loss.backward()
            optimizer.step()
            loss_total += loss.detach() if is_detached else loss
    variables = [issue.data["variable"] for issue in select_issues(run)]
    assert variables == ([] if is_detached else ["loss_total"])


def test_search_for_the_variable_keeps_no_local_alive():
    """Python 3.12 stores a snapshot in each frame whose `f_locals` is read."""
    model, loss_total, references = create_mlp(), 0, []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wc.watch() as run:
        for inputs in torch.randn(10, 32, 8):
            unrelated_tensor = torch.zeros(1)
            references.append(weakref.ref(unrelated_tensor))
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
            loss.backward()
            optimizer.step()
            loss_total += loss
            del unrelated_tensor
            assert references[-1]() is None
    assert [issue.data["variable"] for issue in select_issues(run)] == ["loss_total"]
