"""Importing CSV, Trainer, TensorBoard and nvidia-smi logs."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wincore_nb as wc
from tests.field import get_field_file
from wincore_nb.record import RunFileError, importers

CLEAN = """epoch,lr-AdamW,step,train_loss_epoch,train_loss_step,val_loss
,0.001,999,,,
0,,999,,2.5,
0,,1999,,1.25,
0,,1999,1.875,,1.5
1,0.0005,2999,,nan,
1,,3999,,0.125,
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "clean": CLEAN.encode(),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "Excel": ("sep=;\n" + SEMICOLONS.replace("1999", "1.999") + ";;;;;\n").encode("utf-8-sig"),
    "title rows": ("Résumé: loss, by step\n\n" + CLEAN.upper()).encode("cp1252"),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "restarted": CLEAN.replace("1,0.0005", CLEAN.splitlines()[0] + "\n1,0.0005").encode(),
}


def load_log(tmp_path, content, name="metrics.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return wc.load_run(tmp_path / name, **options)


def assert_expected_run(run):
    frame = run.to_frame()
    assert frame.step.tolist() == [999, 1999, 2999, 3999]
    np.testing.assert_array_equal(frame.loss, [2.5, 1.25, np.nan, 0.125])
    np.testing.assert_allclose(frame.lr, [0.001, 0.001, 0.0005, 0.0005], rtol=1e-7)
    assert [(issue.code, issue.step) for issue in run.issues] == [("loss_nan_or_inf", 2999)]
    assert [1999, 1.5] in run.metric_frame()[["step", "value"]].values.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("form", CSV_VARIANTS)
def test_csv_variants_load_identically(form, tmp_path):
    assert_expected_run(load_log(tmp_path, CSV_VARIANTS[form]))
    assert "NaN at step 2,999" in wc.report(tmp_path, tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_trainer_state_loads(tmp_path, encoding):
    rows = zip(
        [999, 1999, 2999, 3999], [2.5, 1.25, math.nan, 0.125], [0.001, 0.001, 0.0005, 0.0005], strict=True
    )
    history = [{"step": step, "loss": loss, "learning_rate": lr, "grad_norm": 1.0} for step, loss, lr in rows]
    history += [{"step": 1999, "eval_loss": 1.5}, {"step": 3999, "train_loss": 1.0, "train_runtime": 9}]
    assert_expected_run(
        load_log(tmp_path, json.dumps({"log_history": history}).encode(encoding), "trainer_state.json")
    )


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_loads_complete_and_truncated_files(tmp_path, new_style):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "logs") as writer:
        writer.add_text("remark", "not a number")
        for step, loss in zip([999, 1999, 2999, 3999], [2.5, 1.25, math.nan, 0.125], strict=True):
            writer.add_scalar("Loss/train", loss, step, walltime=1e9 + step / 100, new_style=new_style)
            writer.add_scalar("lr", 0.001 if step < 2000 else 0.0005, step)
        writer.add_scalar("Loss/test", 1.5, 1999)
        writer.add_scalar("cut", 1.0, 0)
    run = wc.load_run(tmp_path)
    assert_expected_run(run)
    assert run.status().step_s == pytest.approx(0.01) and run.notes == []
    (file,) = (tmp_path / "logs").iterdir()
    file.write_bytes(file.read_bytes()[:-7])
    assert_expected_run(wc.load_run(file))
    assert "damaged" in wc.load_run(file).notes[0]


@pytest.mark.parametrize("style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_tensorboard_keeps_zeros_and_skips_non_scalars(tmp_path, style):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for step, loss in enumerate([0.5, 0.0, -0.25]):
            writer.add_scalar("loss", loss, step, **style)
            writer.add_histogram("loss", np.arange(9), step)
            writer.add_tensor("loss", torch.ones(2), step)
    assert wc.load_run(tmp_path).to_frame()["loss"].tolist() == [0.5, 0.0, -0.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step,d_loss,g_loss\n1,2,3\n", "'d_loss', 'g_loss' could each be.*loss='d_loss'"),
        ("step,accuracy\n1,2\n", "no training loss.*loss="),
        ("1,2.5\n2,2.4\n", "no header row"),
        ("step,loss\n1,2.5\n2,oops\n", "line 3 has 'oops'"),
        ('step,loss\n1,"2,500"\n2,"1,250"\n', "decimals or thousands"),
        ("step,loss\n1,2,5\n2,1,25\n", "do not fit"),
        ("step,loss,loss\n1,2,3\n", "more than once"),
        ("step,loss\n", "no rows"),
    ],
)
def test_ambiguous_csv_error_names_the_cause(content, message, tmp_path):
    with pytest.raises(RunFileError, match=message):
        load_log(tmp_path, content)


def test_loss_argument_and_size_limit(tmp_path, monkeypatch):
    assert load_log(tmp_path, "step,d_loss,G_Loss\n1,2,3\n", loss="g_loss").to_frame().loss.tolist() == [3]
    assert load_log(tmp_path, "t,nll\n1,2\n2,3\n", loss="nll").to_frame().loss.tolist() == [2, 3]
    monkeypatch.setattr(importers, "MAX_LOG_BYTES", 10)
    with pytest.raises(RunFileError, match="limit"):
        load_log(tmp_path, CLEAN)


def test_nvidia_smi_with_missing_values_two_gpus_and_leak(tmp_path):
    lines = ["timestamp, index, memory.used [MiB], memory.total [MiB], power.draw [W], utilization.gpu [%]"]
    for second in range(120):
        timestamp = f"2026/01/02 03:{second // 60:02}:{second % 60:02}.000"
        lines += [f"{timestamp}, 0, {1000 + 10 * second} MiB, 8190 MiB, [N/A], 97 %"]
        lines += [f"{timestamp}, 1, 5 MiB, 8190 MiB, 21.50 W, [Not Supported]"]
    run = load_log(tmp_path, "\r\n".join(lines).encode("utf-16"), "gpu.csv")
    last = run.hardware_frame().groupby("device").last()
    assert last.used_bytes.tolist() == [2190 * 2**20, 5 * 2**20] and last.time.tolist() == [119, 119]
    assert last.power_w.isna().tolist() == [True, False] and last.utilization.isna().tolist() == [False, True]
    assert [(issue.code, issue.data["seconds_left"]) for issue in run.issues] == [("memory_leak", 600)]


def test_nvidia_smi_with_empty_timestamps_counts_samples_as_seconds(tmp_path):
    run = load_log(tmp_path, "timestamp,memory.used\n,1\n,2\n")
    assert run.hardware_frame().time.tolist() == [0, 1] and "no timestamp" in run.notes[0]


def test_field_logs_load():
    run = wc.load_run(get_field_file("logs/hf-mt5-healthy.json"))
    assert len(run.to_frame()) == 700 and all(issue.severity == "info" for issue in run.issues)
    first = wc.load_run(get_field_file("logs/smi-v100-units.csv")).hardware_frame().iloc[0]
    assert (first.temperature_c, first.total_bytes) == (27, 32768 * 2**20)
    assert (
        wc.load_run(get_field_file("logs/smi-windows-591-all-fields.csv")).hardware_frame().used_bytes[0]
        == 1296 * 2**20
    )
    with pytest.raises(RunFileError, match="no header row"):
        wc.load_run(get_field_file("logs/smi-noheader.csv"))


CSV_TOKENS = [
    "step",
    "loss",
    "memory.used",
    "timestamp",
    ",",
    ";",
    "\n",
    '"',
    "1",
    "2.5",
    "nan",
    "inf",
    " ",
    "-",
    "x",
    "\0",
]


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.sampled_from(["", "step,loss\n", "timestamp,memory.used\n"]),
    st.lists(st.sampled_from(CSV_TOKENS), max_size=14),
)
def test_arbitrary_text_loads_or_raises_run_file_error(tmp_path, header, tokens):
    try:
        run = load_log(tmp_path, header + "".join(tokens))
    except RunFileError as error:
        assert "metrics.csv" in str(error)
    else:
        assert len(run.to_frame()) + len(run.hardware_frame()) > 0 and "imported" in repr(run)


@pytest.mark.parametrize(
    "content",
    [
        '{"train": {"loss": [2, 1, 0.5]}, "val": {"loss": [3, 1.5, 2]}}',
        '{"loss": {"0": 2, "1": 1, "2": 0.5}, "val_loss": {"0": 3, "1": 1.5, "2": 2}}',
        "epoch,loss,val_loss\n0/3,2,3\n1/3,1,1.5\n2/3,0.5,2\n",
    ],
)
def test_history_forms_keep_losses_and_epochs(tmp_path, content):
    run = load_log(tmp_path, content, "history.json" if content.startswith("{") else "history.csv")
    assert run.to_frame().loss.tolist() == [2, 1, 0.5]
    assert (run.get_best().value, run.get_best().epoch) == (1.5, 1)


def test_metric_column_with_text_is_named_in_note(tmp_path):
    run = load_log(tmp_path, "step,loss,val_acc\n1,2,0.5\n2,1,failed\n")
    assert run.notes == ["The 'val_acc' column has text that is not a number, and was ignored."]
