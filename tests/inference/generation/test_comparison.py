"""Each backend of `compare_generation` generates what the model does."""

import pytest
import torch

from tests.inference.generation.comparisons import (
    NEW_TOKENS,
    compare_quickly,
    generate_directly,
    generate_without_eos,
    get_global_state,
    get_model_state,
)
from tests.inference.generation.models import build_tiny_model, create_prompt
from wincore_nb import safe_compile
from wincore_nb.inference.generation import comparison

pytestmark = pytest.mark.usefixtures("frozen_heap")


@pytest.fixture(scope="module")
def first_round_trials():
    """Collect the trials of `full_comparison` from before the winner and the baseline are timed again."""
    return []


@pytest.fixture(scope="module")
def full_comparison(first_round_trials):
    confirm_winner = comparison._confirm_winner

    def record_and_confirm(trials, *arguments):
        first_round_trials.extend(trials)
        confirm_winner(trials, *arguments)

    torch.set_num_threads(1)
    model, draft = build_tiny_model().train(), build_tiny_model(n_layer=1).train()
    draft.generation_config.update(num_assistant_tokens=3, num_assistant_tokens_schedule="heuristic")
    before = get_model_state(model), get_model_state(draft), get_global_state()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(comparison, "_confirm_winner", record_and_confirm)
        result = compare_quickly(model, create_prompt(), None, draft=draft, requests=6, slots=2)
    assert (get_model_state(model), get_model_state(draft), get_global_state()) == before
    return model.eval(), result


@pytest.mark.slow
def test_each_backend_runs_or_reports_reason(full_comparison):
    model, result = full_comparison
    ran = {trial.backend for trial in result.trials if not trial.fault}
    assert ran - {"int8"} == {
        *("dynamic", "static", "paged", "speculative", "eager-attention", "sdpa-flash", "sdpa-math"),
        *("fixed batches", "continuous"),
    }
    for name in ran - {"int8", "fixed batches", "continuous"}:
        assert result[name].tokens == generate_without_eos(model, create_prompt()) and result[name].right, (
            name
        )
    assert len(set(result["dynamic"].tokens[0])) > 3
    assert "GPU" in result["cuda-graphs"].fault and "only if listed" in result["compile"].fault
    assert result["flex"].fault == "GPT2LMHeadModel does not support flex_attention"
    assert result["flex"].tokens_per_s is None and "Did not run" in str(result)
    assert list(result.to_frame().backend) == [trial.backend for trial in result.trials]
    with pytest.raises(ValueError, match="requires a CUDA GPU"):
        result.generator("cuda-graphs")


@pytest.mark.slow
def test_token_times_fit_within_the_run_that_measured_them(full_comparison, first_round_trials):
    timed_trials = [trial for trial in first_round_trials if not trial.fault and not trial.queued]
    assert len(timed_trials) >= 7
    for trial in timed_trials:
        tokens_s = trial.first_token_s + (NEW_TOKENS - 1) * trial.between_tokens_s
        assert 0 < tokens_s <= trial.timing.median_s
        final_trial = full_comparison[1][trial.backend]
        assert final_trial.tokens_per_s == pytest.approx(NEW_TOKENS / final_trial.timing.median_s)


@pytest.mark.slow
def test_cache_bytes_equal_allocated_storage(full_comparison):
    token_bytes = 2 * 2 * 64 * 4
    result = full_comparison[1]
    assert result["dynamic"].cache_bytes == (12 + NEW_TOKENS - 1) * token_bytes
    assert result["static"].cache_bytes == 64 * token_bytes
    assert result["paged"].cache_bytes == 3 * 32 * token_bytes  # transformers adds two pages for padding
    assert result["speculative"].cache_bytes >= 1.4 * result["dynamic"].cache_bytes


@pytest.mark.slow
def test_queue_generates_requested_length_per_request(full_comparison):
    model, result = full_comparison
    expected = [generate_without_eos(model, create_prompt())[0][:length] for length in result.queue.lengths]
    assert result["continuous"].tokens == result["fixed batches"].tokens == expected
    assert len(set(result.queue.lengths)) > 3 and not result.winner.queued


@pytest.mark.slow
def test_generators_match_model_generate(full_comparison):
    model, result = full_comparison
    before = get_global_state()
    assert torch.equal(result(create_prompt()), generate_directly(model, create_prompt()))
    result.best.close()
    end = generate_without_eos(model, create_prompt(70, 2))[0][3]
    model.generation_config.eos_token_id, own = end, model.generation_config.eos_token_id
    ending = compare_quickly(model, create_prompt(), "static,paged", new_tokens=2)
    model.generation_config.eos_token_id = own
    for name in ("dynamic", "static", "paged"):
        call = ending.generator(name)
        with torch.inference_mode():
            call(create_prompt(5))
        for ids in (create_prompt(5), create_prompt(70, 2), create_prompt(70, 2)[:1]):
            assert torch.equal(
                call(ids, max_new_tokens=NEW_TOKENS), generate_directly(model, ids, eos_token_id=end)
            ), name
        call.close()
    assert get_global_state() == before


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mistral", "gemma3_text"])
def test_backends_support_sliding_windows_gqa_and_padding(model_type, device):
    model, prompts = build_tiny_model(model_type, device), [create_prompt(n)[0].tolist() for n in (14, 5)]
    result = compare_quickly(
        model, prompts, "static,paged,speculative", draft=build_tiny_model(model_type, device, seed=1)
    )
    expected = [generate_without_eos(model, torch.tensor([ids], device=device))[0] for ids in prompts]
    assert [(trial.fault, trial.tokens) for trial in result.trials] == [(None, expected)] * 4
    assert "one prompt at a time" in str(result)


@pytest.mark.slow
def test_sampling_settings_apply_to_every_backend(device):
    model, ids = build_tiny_model(device=device), create_prompt(device=device)
    model.generation_config.update(do_sample=True, top_k=3)
    before = get_global_state()
    result = compare_quickly(model, ids, "static,paged,speculative", temperature=5.0, draft=model)
    assert get_global_state() == before and result.sampling == "sampling, temperature 5.0, top_k 3"
    for trial in result.trials:
        assert trial.tokens == generate_without_eos(model, ids, do_sample=False), trial
        call = result.generator(trial.backend)
        torch.manual_seed(0)
        drawn = {call(ids, max_new_tokens=2)[0, 12].item() for _ in range(24)}
        assert drawn == set(model(ids).logits[0, -1].topk(3).indices.tolist()), trial.backend
        call.close()


def test_setting_is_applied_or_backend_is_skipped():
    model = build_tiny_model()
    result = compare_quickly(model, create_prompt(), "static,paged", repetition_penalty=3.0)
    assert (
        result["static"].tokens
        == generate_without_eos(model, create_prompt(), repetition_penalty=3.0)
        != generate_without_eos(model, create_prompt())
    )
    assert "would ignore" in result["paged"].fault and "RepetitionPenalty" in result["paged"].fault


def test_identical_draft_has_full_acceptance_rate():
    model = build_tiny_model()
    assert (
        compare_quickly(model, create_prompt(), "speculative", draft=model)["speculative"].acceptance_rate
        == 1
    )
    short = compare_quickly(model, create_prompt(), "speculative", draft=build_tiny_model(n_positions=16))
    assert "the draft has 16 positions" in short["speculative"].fault


def test_compiled_model_with_generation_state_is_copied():
    model = build_tiny_model()
    expected = generate_directly(model, create_prompt(), cache_implementation="static")
    model.cached = [model(create_prompt())]  # copy.deepcopy rejects non-leaf tensors
    model.forward = torch.compile(model.forward, backend=lambda *_: pytest.fail("the user's model ran"))
    for wrapped in (torch.compile(model), safe_compile(model)):
        result = compare_quickly(wrapped, create_prompt(), "eager-attention", new_tokens=2)
        assert torch.equal(result(create_prompt(), max_new_tokens=NEW_TOKENS), expected)
        assert type(model_copy := result.best.get_runner().model) is type(model)
        assert model_copy.lm_head.weight is model.lm_head.weight
