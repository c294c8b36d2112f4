"""How `compare_generation` times and scores backends, and selects the winner."""

import time

import pytest
import torch

from tests.inference.generation.comparisons import compare_quickly, generate_without_eos
from tests.inference.generation.models import build_tiny_model, create_prompt
from wincore_nb.benchmarking import timer
from wincore_nb.inference.generation import backends, comparison, runners
from wincore_nb.inference.generation.runners import GenerationRunner

pytestmark = pytest.mark.usefixtures("frozen_heap")


@pytest.mark.slow
def test_first_token_and_inter_token_latency_are_separate(monkeypatch):
    model = build_tiny_model(n_layer=1)
    model.lm_head.register_forward_hook(lambda *_: time.sleep(0.004))
    model.transformer.wte.register_forward_hook(lambda m, x, y: time.sleep(0.03 * (y.shape[1] > 1)))
    monkeypatch.setattr(comparison, "_confirm_winner", lambda *_: None)  # it would replace `timing`
    for trial in compare_quickly(model, create_prompt(), "paged", new_tokens=3).trials:
        assert trial.first_token_s >= 0.034 and trial.between_tokens_s >= 0.004
        assert trial.first_token_s + 2 * trial.between_tokens_s <= trial.timing.median_s


@pytest.mark.slow
def test_fast_incorrect_backend_does_not_win(monkeypatch):
    model, other = build_tiny_model(n_layer=1), build_tiny_model(n_layer=1)
    expected = generate_without_eos(model, create_prompt())[0]
    incorrect_token = next(token for token in range(3, 211) if token not in expected)

    def corrupt_logits(module, arguments, options, output):
        if options["position_ids"][0, -1] == 12 + 2:
            output.logits[..., incorrect_token] = 1e4

    other.register_forward_hook(corrupt_logits, with_kwargs=True)
    logit_gap = (
        logits := model(torch.tensor([create_prompt()[0].tolist() + expected[:3]])).logits[0, -1]
    ).max() - logits[incorrect_token]
    slow = model.register_forward_hook(lambda *_: time.sleep(0.02))
    monkeypatch.setitem(backends.RUNNER_FACTORIES, "static", lambda context: GenerationRunner(other))
    result = compare_quickly(model, create_prompt(), "static", new_tokens=5)
    slow.remove()
    assert result.winner.backend == "dynamic" and not result["static"].right
    assert result["static"].token_match.token_index == 3 and "differs from token 3" in str(result)
    assert result["static"].token_match.max_logit_gap == pytest.approx(logit_gap.item(), abs=1e-3)
    assert compare_quickly(model, create_prompt(), "static", new_tokens=5, tolerance=logit_gap.item() + 0.1)[
        "static"
    ].right


def test_backend_that_is_slower_when_retimed_does_not_win(monkeypatch):
    """On a simulated clock, static is the faster for its first 10 forward passes, and then the slower."""
    model, other = build_tiny_model(n_layer=1), build_tiny_model(n_layer=1)
    baseline_passes_s, static_passes_s = [], []
    model.register_forward_hook(lambda *_: baseline_passes_s.append(0.02))
    other.register_forward_hook(
        lambda *_: static_passes_s.append(0.1 if len(static_passes_s) >= 10 else 0.001)
    )
    monkeypatch.setattr(timer, "perf_counter", lambda: sum(baseline_passes_s) + sum(static_passes_s))
    monkeypatch.setitem(backends.RUNNER_FACTORIES, "static", lambda context: GenerationRunner(other))
    result = compare_quickly(model, create_prompt(), "static", new_tokens=2)
    assert result.winner.backend == "dynamic" and result.winner.timing.median_s == pytest.approx(0.04)
    assert result["static"].timing.median_s == pytest.approx(0.2)


@pytest.mark.slow
def test_winner_is_retimed_without_streamer_interleaved_with_baseline(monkeypatch):
    model, other, order = build_tiny_model(n_layer=1), build_tiny_model(n_layer=1), []
    model.register_forward_hook(lambda *_: order.append("a") or time.sleep(0.15))
    other.register_forward_hook(lambda *_: order.append("b"))
    monkeypatch.setitem(backends.RUNNER_FACTORIES, "static", lambda context: GenerationRunner(other))
    put = runners._TokenTimer.put
    monkeypatch.setattr(runners._TokenTimer, "put", lambda *args: time.sleep(0.05) or put(*args))
    winner = compare_quickly(model, create_prompt(), "static", new_tokens=2).winner
    assert winner.backend == "static" and winner.timing.median_s < 0.1 <= winner.first_token_s
    assert "".join(order).endswith("aabb" * 5)


@pytest.mark.slow
def test_backend_that_fails_when_retimed_does_not_win(monkeypatch):
    class FailsWhenRetimed(GenerationRunner):
        def run(self, workload, settings, timed=False):
            if not timed:
                raise torch.OutOfMemoryError
            return super().run(workload, settings, timed)

    model, other = build_tiny_model(n_layer=1), build_tiny_model(n_layer=1)
    model.register_forward_hook(lambda *_: time.sleep(0.1))
    monkeypatch.setitem(backends.RUNNER_FACTORIES, "static", lambda context: FailsWhenRetimed(other))
    result = compare_quickly(model, create_prompt(), "static", new_tokens=2)
    assert result.winner.backend == "dynamic" and "GPU memory" in result["static"].fault


def test_cpu_contention_adds_warning(busy_core):
    model = build_tiny_model(n_layer=1)
    model.register_forward_hook(lambda *_: time.sleep(0.05))
    assert "warning: Other processes used" in str(compare_quickly(model, create_prompt(), new_tokens=2))


def test_int8_weights_are_scored_against_the_model():
    pytest.importorskip("torchao")
    model = build_tiny_model("llama")
    result = compare_quickly(model, create_prompt(), "int8", tolerance=0.5)
    assert result["int8"].right and result["int8"].cache_bytes == result["dynamic"].cache_bytes
    weight = result.generator("int8").get_runner().model.model.layers[0].mlp.up_proj.weight
    assert weight.qdata.dtype == torch.int8 and type(model.lm_head.weight) is torch.nn.Parameter
