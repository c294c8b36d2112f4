"""The backends of `compare_generation` that need a GPU."""

import pytest
import torch

from tests.inference.generation.comparisons import (
    compare_quickly,
    generate_directly,
    get_global_state,
    get_model_state,
)
from tests.inference.generation.models import build_tiny_model, create_prompt

pytestmark = pytest.mark.usefixtures("frozen_heap")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["compile", "cuda-graphs"])
def test_cuda_graphs_are_correct_and_captured_once(backend):
    model, ids = build_tiny_model(device="cuda", n_layer=1), create_prompt(device="cuda")
    before = get_model_state(model), get_global_state()
    result = compare_quickly(model, ids, backend)
    assert (get_model_state(model), get_global_state()) == before
    assert result[backend].right and not result[backend].note, result
    call, other = result.generator(backend), create_prompt(20, device="cuda")
    assert torch.equal(call(ids), generate_directly(model, ids))
    with torch.profiler.profile() as profile, torch.inference_mode():
        actual = call(other)
    names = [event.name for event in profile.events()]
    assert (
        torch.equal(actual, generate_directly(model, other))
        and names.count("cudaGraphLaunch") >= actual.shape[1] - 21
    )
    assert not any("BeginCapture" in name for name in names)
    for ids in (create_prompt(70, 2, "cuda"), create_prompt(9, 3, "cuda"), other):
        assert torch.equal(call(ids), generate_directly(model, ids))


@pytest.mark.gpu
def test_sliding_window_does_not_recompile_per_token():
    from torch._dynamo.utils import counters

    model, before = (
        build_tiny_model("mistral", "cuda", sliding_window=16, num_hidden_layers=1),
        counters["stats"]["unique_graphs"],
    )
    result = compare_quickly(model, create_prompt(), "compile,cuda-graphs", new_tokens=12)
    assert "sliding window" in result["cuda-graphs"].fault
    assert result["compile"].right and counters["stats"]["unique_graphs"] - before <= 4, result


@pytest.mark.gpu
def test_attention_kernels_match_baseline_in_fp16():
    model = build_tiny_model("llama", "cuda", head_dim=64).half()
    result = compare_quickly(model, create_prompt(), "attention,continuous")
    for name in ("eager-attention", "sdpa-flash", "sdpa-cudnn", "sdpa-math", "flex", "continuous"):
        assert not result[name].fault and result[name].token_match.max_logit_gap < 0.1, result
