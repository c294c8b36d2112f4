import textwrap
from pathlib import Path

import pytest
from IPython.core.error import UsageError

import wincore_nb as wc
from tests.tune.loops import read_fake_clock
from wincore_nb._utils.tune_options import _KINDS
from wincore_nb.benchmarking import timer
from wincore_nb.tune import candidates, recipe_runner
from wincore_nb.tune.memory.memory_changes import MEMORY_KINDS

CELL = """
from tests.tune.loops import advance_clock
model, loaders = create_mlp(), {"train": create_loader()}
adam = torch.optim.Adam(model.parameters())
def step(batch):
    train_model(model, adam, [batch])
    advance_clock(0 if adam.defaults["fused"] else 30)
"""


def test_reported_code_runs_in_notebook(shell, monkeypatch):
    monkeypatch.setattr(recipe_runner, "_MAX_TIMING_S", 0.015)
    monkeypatch.setattr(timer, "perf_counter", read_fake_clock)
    shell.run_cell(CELL).raise_error()
    report = shell.run_line_magic("tune", """step model "loaders['train']" --only fused,channels-last""")
    assert not shell.ev("adam.state") and len(report.trials) == 2
    shell.run_cell(report.code).raise_error()
    assert shell.ev("adam.defaults['fused']")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("missing", "Cannot evaluate 'missing' for the step argument: name 'missing' is not defined"),
        ("", "Cannot evaluate 'loader' for the loader argument"),
        ("step model create_loader", "loader must support repeated iteration, got function"),
        ("step model create_loader() --budget -1", "above 0"),
        ("step model create_loader() --skip fast", "Unknown kind of change 'fast'"),
        ("step model create_loader() --run nothing", "nothing"),
    ],
)
def test_invalid_argument_raises_usage_error(shell, line, expected_message):
    shell.run_cell(CELL).raise_error()
    with pytest.raises(UsageError, match=expected_message):
        shell.run_line_magic("tune", line)


def test_step_error_keeps_its_traceback(shell):
    shell.run_cell(CELL + "def step(batch): raise ValueError('mine')").raise_error()
    with pytest.raises(ValueError, match="mine"):
        shell.run_line_magic("tune", "step model create_loader()")


def test_help_lists_every_kind():
    assert _KINDS.split(", ") == [*candidates.CANDIDATE_GENERATORS, *MEMORY_KINDS]


TRAINING_CELL = """
for epoch in range(2):
    for batch in loaders["train"]:
        step(batch)
        step_count += 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("applies", [False, True])
def test_cell_is_run_only_with_apply(shell, monkeypatch, applies):
    monkeypatch.setattr(recipe_runner, "_MAX_TIMING_S", 0.015)
    monkeypatch.setattr(timer, "perf_counter", read_fake_clock)
    shell.run_cell(CELL + "step_count = 0").raise_error()
    report = shell.run_cell_magic("tune", "--budget 600 --only fused" + " --apply" * applies, TRAINING_CELL)
    expected_count = 2 * shell.ev("len(loaders['train'])") * applies
    assert shell.ev("step_count") == expected_count and bool(shell.ev("adam.defaults['fused']")) == applies
    if applies:
        assert len(wc.last_run().to_frame()) == expected_count
    else:
        assert "line 3 of the cell, `for epoch in range(2):`" in report.code and "fuse(adam)" in report.code


def test_options_of_the_other_form_are_refused(shell):
    with pytest.raises(UsageError, match="takes no step"):
        shell.run_cell_magic("tune", "step", "pass")
    with pytest.raises(UsageError, match="needs %%tune"):
        shell.run_line_magic("tune", "--apply")


@pytest.fixture
def training_shell(shell, monkeypatch, tmp_path):
    monkeypatch.setattr(recipe_runner, "_MAX_TIMING_S", 0.015)
    monkeypatch.setattr(timer, "perf_counter", read_fake_clock)
    monkeypatch.chdir(tmp_path)
    shell.run_cell(CELL + "step_count = 0").raise_error()
    return shell


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "%%time" + TRAINING_CELL,
        "%%watch\n%%time" + TRAINING_CELL,
        "%time history = [step(batch) for _ in range(4) for batch in loaders['train']]",
        "exec(source)",
        "%run -i train.py",
        "import os; os.chdir('data')" + TRAINING_CELL,
    ],
    ids=["time", "watch", "time_line", "exec", "run", "chdir"],
)
def test_state_is_restored_after_indirect_code(training_shell, tmp_path, cell):
    (tmp_path / "train.py").write_text("learning_rate = 1" + TRAINING_CELL)
    (tmp_path / "data").mkdir()
    variables = training_shell.user_ns
    variables["source"] = TRAINING_CELL
    weights = variables["adam"].param_groups[0]["params"]
    expected_weights, expected_names = [each.tolist() for each in weights], set(variables)
    report = training_shell.run_cell_magic("tune", "--budget 600 --only fused", cell)
    assert "wc.tune.fuse(" in report.code and "get_ipython" not in report.code
    assert [each.tolist() for each in weights] == expected_weights and variables["step_count"] == 0
    assert {name for name in variables.keys() - expected_names if name[0] != "_"} == set()
    assert Path.cwd().samefile(tmp_path)


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        ("%%capture output" + TRAINING_CELL, "second cell magic, `%%capture output`"),
        ("import os\nos.mkdir('new')\nos.chdir('new')" + TRAINING_CELL, "new directory 'new' at .*:4"),
    ],
)
def test_cell_that_cannot_be_isolated_is_refused(training_shell, tmp_path, cell, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        training_shell.run_cell_magic("tune", "--only fused", cell)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_apply_changes_the_optimizer_of_every_fold(training_shell):
    cell = "optimizers = []\nfor fold in range(2):\n    adam = type(adam)(adam.param_groups[0]['params'])\n"
    cell += "    optimizers.append(adam)" + textwrap.indent(TRAINING_CELL, "    ")
    training_shell.run_cell_magic("tune", "--budget 600 --only fused --apply", cell)
    assert [each.defaults["fused"] for each in training_shell.ev("optimizers")] == [True, True]
