"""Compilation by block, and in a subprocess that shares torch's cache."""

import copy
import pickle
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from torch._dynamo.utils import counters

import wincore_nb as wc
from tests.tune.loops import ATTENTION, CONVOLUTIONS, build_namespace
from wincore_nb.tune import candidates
from wincore_nb.tune.background_compiler import BackgroundCompiler, find_cache_key_module
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.recipe import Recipe, RecipeChange
from wincore_nb.tune.recipe_inspection import changes_first_batch
from wincore_nb.tune.recipe_runner import RecipeRunner
from wincore_nb.tune.step_function_loop import StepFunctionLoop

pytestmark = pytest.mark.slow
BLOCKS = ATTENTION.replace("range(2)", "range(3)").replace("batch_first", "dropout=0.0, batch_first")


def create_loop(variables):
    return StepFunctionLoop(variables["train"], variables["net"], variables["batches"], ())


def test_equal_blocks_share_one_compilation_and_copies_use_their_own_weights():
    model, x = build_namespace(BLOCKS)["net"], torch.randn(2, 3, 128, requires_grad=True)
    expected, start_count = model(x), counters["stats"]["unique_graphs"]
    wc.tune.compile_blocks(model, backend="eager")
    torch.testing.assert_close(model(x), expected)
    assert counters["stats"]["unique_graphs"] == start_count + 1
    other = copy.deepcopy(model)
    torch.nn.init.zeros_(other[2].norm2.weight)
    torch.testing.assert_close(other(x), other[3].bias.expand(2, 3, 4))
    with pytest.raises(ValueError, match="no repeated blocks"):
        wc.tune.compile_blocks(model[3])


@pytest.mark.parametrize(
    ("source", "expected_labels"),
    [(BLOCKS, ["safe_compile by block", "safe_compile"]), (CONVOLUTIONS, ["safe_compile"])],
    ids=["transformer", "convnet"],
)
def test_compilation_by_block_is_proposed_for_a_stack_of_equal_blocks(source, expected_labels):
    changes = candidates.CANDIDATE_GENERATORS["compile"][1](create_loop(build_namespace(source)), Recipe())
    assert [change.label for change in changes] == expected_labels


def compile_in_background(variables, recipe):
    """Return whether the subprocess succeeded, and the cache statistics of the step that follows."""
    loop, deadline = create_loop(variables), SearchDeadline(600)
    with loop.isolate_side_effects():
        loop.inspect_behavior(deadline)
        runner = RecipeRunner(loop, deadline, formatter=None)
        with closing(BackgroundCompiler(runner)) as compiler:
            compiler.start_compiling(recipe)
            compiler.wait_for_cache(0)
            has_succeeded = compiler.has_succeeded
        before = counters["aot_autograd"].copy()
        with runner.apply_recipe(recipe) as applied:
            applied.run_sample_step()
    return has_succeeded, counters["aot_autograd"] - before


def test_subprocess_runs_notebook_model_and_writes_none_of_its_files(tmp_path):
    source = CONVOLUTIONS + "net.register_forward_hook(lambda *args: path.write_text('called') and None)"
    variables = build_namespace(source)
    variables["path"] = tmp_path / "log"
    recipe = Recipe((RecipeChange("channels_last", "", "wc.tune.channels_last({model}, {optimizer0})"),))
    assert compile_in_background(variables, recipe)[0] and not list(tmp_path.iterdir())


def test_model_that_cannot_be_pickled_starts_no_subprocess():
    variables = build_namespace(CONVOLUTIONS + "import threading; net.lock = threading.Lock()")
    assert not compile_in_background(variables, Recipe())[0]


@pytest.mark.gpu
def test_trial_loads_the_graphs_that_the_subprocess_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = "wc.tune.compile_blocks({model}, dynamic=False)"
    recipe = Recipe((RecipeChange("compile", "", code),))
    has_succeeded, statistics = compile_in_background(build_namespace(BLOCKS, "cuda"), recipe)
    assert has_succeeded and statistics["autograd_cache_hit"] and not statistics["autograd_cache_miss"], (
        statistics
    )


def test_subprocess_pickles_cache_keys_as_its_parent_does():
    script = f"""
import pickle, torch
from wincore_nb.tune.background_compiler import set_cache_key_module
for name in ["__mp_main__", "missing_module", {find_cache_key_module()!r}]:
    set_cache_key_module(name)
    assert name.encode() in pickle.dumps(torch.contiguous_format)
print(pickle.dumps(torch.contiguous_format))
"""
    child_key = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    assert child_key == str(pickle.dumps(torch.contiguous_format))


def create_language_model(device="cpu"):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).to(device), torch.randint(64, (2, 8), device=device)


def test_language_model_shares_one_block_and_fills_its_cache_only_when_needed():
    model, tokens = create_language_model()
    expected, start_count = model(tokens, labels=tokens).loss, counters["stats"]["unique_graphs"]
    wc.tune.compile_blocks(model, backend="eager")
    for each in (model, copy.deepcopy(model)):
        torch.testing.assert_close(each(tokens, labels=tokens).loss, expected)
    assert counters["stats"]["unique_graphs"] == start_count + 2  # the block and the loss
    with torch.compiler.set_stance("force_eager"):
        assert model(tokens, use_cache=True).past_key_values.get_seq_length() == 8
        assert model.eval()(tokens).past_key_values.get_seq_length() == 8


@pytest.mark.gpu
@pytest.mark.parametrize("has_mask", [False, True])
def test_compiled_blocks_of_language_model_replay_in_cuda_graph(has_mask):
    (model, tokens), (reference, _) = create_language_model("cuda"), create_language_model("cuda")
    wc.tune.compile_blocks(model, backend="aot_eager", dynamic=False)
    model.forward = wc.tune.graphed(model)
    for padding_count in (0, 3):
        mask = torch.ones_like(tokens)
        mask[0, 8 - padding_count :] = 0
        arguments = {"labels": tokens} | ({"attention_mask": mask} if has_mask else {})
        for each in (model, reference):
            each(tokens, **arguments).loss.backward()
    assert model.forward.replays == 2, model.forward.reason
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=1e-4, rtol=1e-3)


def test_first_batch_of_workers_is_compared_under_a_recipe_with_graphs():
    loop, deadline = create_loop(build_namespace(CONVOLUTIONS)), SearchDeadline(600)
    recipe = Recipe((RecipeChange("graphs", "", "{model}.forward = wc.tune.graphed({model})"),))
    with loop.isolate_side_effects():
        loop.inspect_behavior(deadline)
        assert not changes_first_batch(RecipeRunner(loop, deadline, formatter=None), recipe)
