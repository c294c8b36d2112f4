"""The search through the magic, the command and the Trainers, and its recipes under a watch or a check."""

import pytest
import torch
from IPython.core.error import UsageError
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import wincore_nb as wc
from tests.tune.loops import IMPORTS
from tests.tune.memory import programs
from tests.tune.memory.programs import build_program, fit_program
from wincore_nb.cli.main import main
from wincore_nb.tune.recipe_injection import inject_sections

pytestmark = pytest.mark.slow
SETTINGS = f"{IMPORTS}device, scale, epoch_count = 'cpu', 1, 6\n"
TRANSFORMERS = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
options = dict(n_embd=16, n_layer=2, n_head=2, n_positions=32, bos_token_id=0, eos_token_id=0)
net = GPT2LMHeadModel(GPT2Config(vocab_size=500, attn_implementation="eager", **options))
tokens = torch.randint(500, (32, 32))
labels = tokens.masked_fill(torch.arange(32) >= torch.randint(2, 33, (32, 1)), -100)
data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels)]
"""
TRAINER = """
options = dict(num_train_epochs=epoch_count, use_cpu=True, report_to=[], save_strategy="no")
trainer = Trainer(net, TrainingArguments(".", per_device_train_batch_size=16, **options), train_dataset=data)
trainer.train()
"""
LIGHTNING = """
import lightning

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        self.log("loss", loss := compute_loss(*batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
"""
LIGHTNING_FIT = """
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
trainer = lightning.Trainer(max_epochs=epoch_count, enable_model_summary=False, **options)
trainer.fit(Task(), batches)
"""


def record_batch_sizes(layer):
    sizes = set()
    layer.register_forward_pre_hook(lambda _, args: sizes.add(len(args[0])))
    return sizes


def test_apply_trains_with_recipe_and_raises_no_false_alarm(shell):
    shell.run_cell(SETTINGS + programs.RESIDUAL).raise_error()
    shell.run_cell_magic("tune", "--budget 600 --max-memory 0.5MiB --skip amp,compile --apply", programs.LOOP)
    status = wc.last_run().status()
    assert len(wc.last_run().to_frame()) == 24 and shell.ev("net.forward.size") < 16
    assert not [each for each in status.issues if each.code in ("zero_grad_missing", "eval_with_grad")]
    assert not [each for each in status.notes if "disabled" in each]


def test_apply_does_not_run_cell_if_nothing_fits(shell):
    shell.run_cell(SETTINGS + programs.RESIDUAL).raise_error()
    with pytest.raises(UsageError, match="No recipe fits"):
        shell.run_cell_magic("tune", "--max-memory 0.1MiB --only fused --apply", programs.LOOP)
    assert not shell.ev("opt.state")


def test_command_fits_script_that_builds_its_model(tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(SETTINGS + programs.BATCH_NORM + programs.LOOP)
    assert main(["tune", "--max-memory", "1.4MiB", "--only", "checkpointing", str(script)]) == 0
    assert "wc.tune.checkpoint_layers(net.first" in capsys.readouterr().out


def test_transformers_trainer_gets_statements_that_weight_its_labels(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    variables, train_fn = build_program(TRANSFORMERS, TRAINER)
    report = fit_program(train_fn, "1MiB", skip=["amp", "compile", "checkpointing"])
    for call in ("use_efficient_attention(net)", "chunk_cross_entropy(net", "split_batches(net"):
        assert call in report.code, report
    assert report.best.drift.gradient < 1e-4 and variables["net"].config._attn_implementation == "eager"
    assert report.best.predicted_bytes == pytest.approx(report.best.peak_bytes, rel=0.1)


def test_kv_cache_is_disabled_in_decoder_that_has_its_own_configuration():
    setup = """
from transformers import T5Config, T5ForConditionalGeneration
options = dict(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
net = T5ForConditionalGeneration(T5Config(vocab_size=20, dropout_rate=0.0, **options))
opt = torch.optim.SGD(net.parameters())
batches = DataLoader(TensorDataset(*torch.randint(20, (2, 16, 32))), 8)
compute_loss = lambda x, y: net(input_ids=x, labels=y).loss
"""
    report = fit_program(build_program(setup)[1], 380 * 2**10, only=["checkpointing"])
    assert "net.decoder.config.use_cache = False" in report.code and "checkpoint_layers" in report.code, (
        report
    )


@pytest.mark.filterwarnings("ignore")
def test_lightning_recipe_is_applied_although_optimizer_has_no_variable(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    variables, train_fn = build_program(programs.RESIDUAL + LIGHTNING, LIGHTNING_FIT)
    report = fit_program(train_fn, "0.5MiB", only=["fused", "micro_batches"])
    variables["epoch_count"], sizes = 1, record_batch_sizes(variables["net"].head)
    with inject_sections(report.sections):
        train_fn()
    assert max(sizes) < 16 and variables["trainer"].optimizers[0].defaults["fused"]


@pytest.mark.filterwarnings("ignore")
def test_model_that_has_no_variable_is_changed_before_its_first_call(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    setup = LIGHTNING.replace("self.net = net", "self.net = Tagger()").replace(
        "compute_loss(*batch)", "F.cross_entropy(self.net(batch[0]).transpose(1, 2), batch[1])"
    )
    loop = LIGHTNING_FIT.replace("trainer = ", "").replace("\ntrainer.fit", ".fit")
    variables, train_fn = build_program(programs.RESIDUAL + setup, loop)
    report = fit_program(train_fn, "0.5MiB", only=["fused", "micro_batches"])
    assert "`model` (the Tagger)" in report.code and "fused=True" in report.code
    variables["epoch_count"], sizes, fused = 1, set(), set()
    with (
        inject_sections(report.sections),
        register_module_forward_pre_hook(lambda x, args: sizes.add(len(args[0]) * isinstance(x, nn.Linear))),
        register_optimizer_step_post_hook(lambda optimizer, *_: fused.add(optimizer.defaults["fused"])),
    ):
        train_fn()
    assert 0 < max(sizes) < 16 and fused == {True}
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl


@pytest.mark.parametrize("setup", [programs.RESIDUAL, programs.LANGUAGE], ids=["residual", "language"])
def test_check_accepts_pasted_recipe(setup):
    variables, train_fn = build_program(setup)
    expected = {each.code for each in wc.check_training(train_fn, 0.1, quiet=True).issues}
    if setup is programs.LANGUAGE:
        wc.tune.chunk_cross_entropy(variables["net"])
    wc.tune.split_batches(variables["net"], 6)
    assert {each.code for each in wc.check_training(train_fn, 0.1, quiet=True).issues} <= expected


def test_hand_written_attention_gets_advice_and_builtin_attention_gets_code():
    setup = programs.RESIDUAL.replace("x + self.down(", "self.attend(x) + self.down(")
    builtin = "Block.attend = lambda self, x: attention(x, x, x)[0]\n"
    builtin += "net.attention = attention = nn.MultiheadAttention(16, 4, batch_first=True)\n"
    report = fit_program(build_program(setup + builtin)[1], "4MiB", only=["attention"])
    assert "wc.tune.use_efficient_attention(net)" in report.code and not report.advice
    written = "Block.attend = lambda self, x: (x @ x.mT).softmax(-1) @ x\n"
    report = fit_program(build_program(setup + written)[1], "1MiB", only=["attention"])
    assert "scaled_dot_product_attention" in report.advice[0]


def test_weights_that_exceed_limit_are_reported_without_a_step():
    failure = "        raise torch.OutOfMemoryError('CUDA out of memory.')\n"
    variables, train_fn = build_program(
        programs.RESIDUAL, programs.LOOP.replace("        opt.step()\n", failure)
    )
    report = fit_program(train_fn, 2**16)
    assert report.shortfall_bytes == 4 * sum(each.nbytes for each in variables["net"].parameters()) - 2**16
    assert "Nothing fits in 64 KiB" in str(report)


def test_error_of_user_code_propagates():
    train_fn = build_program(programs.RESIDUAL, programs.LOOP + "        torch.ones(2)[3]\n")[1]
    with pytest.raises(IndexError, match="out of bounds"):
        fit_program(train_fn, "1MiB")
    assert torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl
