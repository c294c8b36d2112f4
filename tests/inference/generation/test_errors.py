"""`compare_generation` under invalid arguments, failures and interrupts."""

import _thread
import functools
import subprocess
import sys
import threading
import time

import pytest
import torch

from tests.inference.generation.comparisons import (
    compare_quickly,
    get_global_state,
    get_model_state,
)
from tests.inference.generation.models import build_tiny_model, create_prompt

pytestmark = pytest.mark.usefixtures("frozen_heap")


def test_forward_bound_to_original_model_is_rejected():
    model = build_tiny_model(n_layer=1)
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    with pytest.raises(ValueError, match="runs the original"):
        compare_quickly(model, create_prompt())


def test_interrupt_preserves_finished_trials_and_stops_threads():
    model, main = build_tiny_model(), threading.current_thread()
    sent = []

    def interrupt_main_thread(*_):
        if threading.current_thread() is not main and not sent:
            sent.append(_thread.interrupt_main())
            time.sleep(0.3)

    model.register_forward_hook(interrupt_main_thread)
    before = get_model_state(model), get_global_state()
    with pytest.raises(KeyboardInterrupt) as caught:
        compare_quickly(model, create_prompt(), "static,paged,sdpa-math", temperature=0.5)
    assert [trial.backend for trial in caught.value.comparison.trials] == ["dynamic", "static"]
    assert (
        "Interrupted" in str(caught.value.comparison)
        and (get_model_state(model), get_global_state()) == before
    )


def test_paged_thread_error_is_recorded_in_trial():
    model, main = build_tiny_model(), threading.current_thread()
    model.register_forward_hook(lambda *_: None if threading.current_thread() is main else 1 / 0)
    assert "division by zero" in compare_quickly(model, create_prompt(), "paged")["paged"].fault


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": torch.nn.Linear(2, 2)}, "model is a Linear, not a transformers causal model"),
        ({"prompts": "hello"}, "require tokenizer="),
        ({"prompts": torch.rand(1, 4)}, "must be token ids"),
        ({"prompts": torch.ones(1, 2, 3, dtype=torch.long)}, "must be token ids"),
        ({"prompts": []}, "is empty"),
        ({"prompts": [[4], []]}, "is empty"),
        ({"prompts": [5, 211]}, "token 211, but the model accepts ids 0 to 210"),
        ({"prompts": {"input_ids": [[4, 5]], "attention_mask": [[1]]}}, "shape of the token ids"),
        ({"prompts": {"input_ids": [[4, 5]], "pixel_values": 0}}, "pixel_values"),
        ({"new_tokens": 250}, "total 262, but the model has 256 positions"),
        ({"new_tokens": 1}, "new_tokens is 1"),
        ({"backends": "statik"}, "Unknown backend 'statik'"),
        ({"tempreature": 1}, "tempreature is neither"),
        ({"temperature": -1.0}, "temperature"),
        ({"max_new_tokens": 4}, "Use new_tokens="),
        ({"num_beams": 2}, "Pass num_beams=1"),
        ({"tolerance": float("nan")}, "tolerance is nan"),
        ({"generation_config": {}}, "not a GenerationConfig"),
        ({"slots": 0}, "slots is 0"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        compare_quickly(**{"model": build_tiny_model(n_layer=1), "prompts": create_prompt()} | options)


def test_missing_or_outdated_dependency_reports_install_command(monkeypatch):
    model = build_tiny_model(n_layer=1)
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    assert "pip install torchao" in compare_quickly(model, create_prompt(), "quantised")["int8"].fault
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"5\.17 or later.*pip install --upgrade transformers"):
        compare_quickly(model, create_prompt())


def test_draft_with_different_vocabulary_is_rejected():
    with pytest.raises(ValueError, match="draft has a vocabulary of 300 tokens, but model has 211"):
        compare_quickly(build_tiny_model(), create_prompt(), draft=build_tiny_model(vocab_size=300))


@pytest.mark.gpu
def test_paged_generator_does_not_block_interpreter_exit():
    code = """if True:
        from tests.inference.generation.comparisons import compare_quickly
        from tests.inference.generation.models import build_tiny_model, create_prompt
        call = compare_quickly(build_tiny_model(device="cuda"), create_prompt(), "paged").generator("paged")
        call(create_prompt())"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)
