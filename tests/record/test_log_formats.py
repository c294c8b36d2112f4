"""Importing the logs of Ultralytics, Keras, MMEngine, W&B, TensorBoard and nvidia-smi."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wincore_nb as wc
from tests.field import get_field_file
from tests.record.test_importers import load_log
from wincore_nb.record import RunFileError


def get_column(run, column):
    return run.to_frame()[column].dropna().tolist()


def get_metric(run, name):
    return run.metric_frame().query("name == @name")[["step", "value"]].values.tolist()


def get_best_point(run, *metric):
    best = run.get_best(*metric)
    return best.value, best.step, best.epoch


def format_json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ("step,max_grad_norm,loss,grad_norm\n0,1,2.5,3\n", "grad_norm", [3]),
        ("step,max_grad_norm,loss\n0,1,2.5\n", "grad_norm", []),
        ("step,loss,head_grad_norm,grad_2.0_norm_total\n0,2.5,0.1,3\n", "grad_norm", [3]),
        ("step,loss,lr_decay,min_lr,lr-AdamW/pg1\n0,2.5,0.9,0,0.01\n", "lr", [0.01]),
        ('"Step","lr-3e-4 - train/loss"\n"500","2.0"\n', "lr", []),
        ('"train/global_step","a - _step","a - train/loss"\n"500","1","2.0"\n', "step", [500]),
        ('"Step","a - loss","a - loss__MIN","a - loss__MAX"\n"5","2","1","3"\n', "loss", [2]),
        ("step,loss,memory.used\n0,2.5,1000\n", "loss", [2.5]),
        ("epoch,loss\n0.5,2\n1.125,1.9\n2.375,1.4\n", "epoch", [0.5, 1.125, 2.375]),
        ("epoch,loss\n1.125,1.9\n2.375,1.4\n", "step", [0, 1]),
        ("Wall time,Step,Value\n1700000000,10,2\n1700000005,20,1\n", "step_s", [0.5]),
        ("step,timestamp,loss\n0,1700000000000,2\n2,1700000001000,1\n", "time", [0, 1]),
        ("epoch,time,loss\n1,10,2\n2,20,1\n", "step_s", [10]),
        ("epoch,time,loss\n1,10,2\n2,11,1\n", "step_s", []),
        ('step,loss\n"1,000",2.5\n"12,000",2.25\n', "step", [1000, 12000]),
        ("step,loss\n1.000,2.5\n2.000,2.25\n", "step", [1, 2]),
        ("step;loss\n1.000;1.250\n2.000;980,5\n", "loss", [1250, 980.5]),
        ("step,loss\n1,3\nnan,2\ninf,2\n4,1\n", "step", [1, 4]),
        ("step,loss,lr\n1,2.5,0.1\n2,2.25,0.1\n3,2", "step", [1, 2]),
        ("step,loss\n" + "".join(f"{i},0.5000\n" for i in range(12)) + "12,0", "step", list(range(12))),
        ("step,loss\n1,2.5\n2,2", "step", [1, 2]),
        ("step,loss\n1,2.5\n2,2\nTotal,4.5\n", "step", [1, 2]),
        ("step,loss\n3,1\n1,2\n2,3\n", "loss", [2, 3, 1]),
        ("step,loss\n1,4\n2,3\n3,nan\n4,nan\n3,2\n4,1\n", "loss", [4, 3, 2, 1]),
        ("epoch,iter,loss\n1,50,4\n1,100,3\n2,50,2\n2,100,1\n", "step", [50, 100, 150, 200]),
        ("step,tag,value\n1,loss,3\n1,acc,0.5\n2,loss,2\n", "loss", [3, 2]),
        ("step,loss_function,loss\n1,mse,tensor(0.5)\n2,mse,tensor(0.25)\n", "loss", [0.5, 0.25]),
        ("Step\tTraining Loss\tValidation Loss\n5\tNo log\t2\n10\t1.5\t1\n", "step", [10]),
    ],
)
def test_csv_column_is_read_correctly(tmp_path, content, column, expected):
    assert get_column(load_log(tmp_path, content), column) == expected


def test_thousands_separator_follows_the_decimal_mark_of_the_file(tmp_path):
    run = load_log(tmp_path, "step;loss;tokens\n1.000;2,5;40.000\n")
    assert get_metric(run, "tokens") == [[1000, 40000]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step,loss\n1.5,2\n", "steps must be integers"),
        ('step,loss,tokens\n1,2,"2,500"\n', "decimals or thousands"),
        ("a," * 10**6, "longer than the limit"),
        ("a," * 10**4, "10,001 columns"),
        ("step,loss" + ",c" * 1990 + "\n" + "1,2\n" * 10**4, "far fewer cells"),
        ('{"step": 1, "loss": 2}\n{"step"\n{"step": 3, "loss": 1}\n', "line 2 is not valid JSON"),
        ('{"loss": [3, 2, 1], "val_loss": [2]}', "different lengths"),
        ("timestamp,memory.used\n01/02/2025 10:00:00,1\n03/02/2025 10:00:00,1\n", "day or the month"),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(RunFileError, match=message):
        load_log(tmp_path, content)


def test_sparse_json_takes_memory_in_proportion_to_its_size(tmp_path):
    load_log(tmp_path, "step,loss\n1,2\n")  # imports the readers
    rows = [{"step": step, "loss": 1, f"m{step % 1000}": 1} for step in range(5000)]
    tracemalloc.start()
    run = load_log(tmp_path, format_json_lines(*rows), "log.jsonl")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5000 * 1000 * 8 / 2 and "Only 64 of the log's 1,000 metrics" in run.notes[0]


def test_ultralytics_loss_is_the_sum_of_its_parts(tmp_path):
    (tmp_path / "results.csv").write_text(
        "  epoch, train/box_loss, train/cls_loss, metrics/mAP50(B), val/box_loss, val/cls_loss, lr/pg0\n"
        "1,2,3,0.25,2,2,0.01\n2,1,2,0.75,1,1.5,0.01\n3,1,1,0.5,1,2,0.01\n"
    )
    run = wc.load_run(tmp_path)
    assert get_column(run, "loss") == [5, 3, 2] and get_column(run, "lr") == [0.01] * 3
    assert get_best_point(run) == (2.5, 2, 2) and get_best_point(run, "metrics/mAP50(B)") == (0.75, 2, 2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("training.log", "epoch,accuracy,loss,val_loss\n0,0.5,3,2.5\n1,0.6,2,1.5\n2,0.7,1,2\n"),
        ("summary.csv", "epoch,train_loss,eval_loss,eval_top1\n0,3,2.5,9\n1,2,1.5,9\n2,1,2,9\n"),
        ("history.json", json.dumps({"loss": [3, 2, 1], "val_loss": [2.5, 1.5, 2]})),
        ("long.csv", "epoch,phase,loss\n0,train,3\n0,val,2.5\n1,train,2\n1,val,1.5\n2,train,1\n2,val,2\n"),
        (
            "log.txt",
            format_json_lines(
                *({"epoch": i, "train_loss": 3 - i, "test": {"loss": v}} for i, v in enumerate([2.5, 1.5, 2]))
            )
            + '{"epoch": 3, "tra',
        ),
    ],
)
def test_log_with_a_row_per_epoch(tmp_path, name, content):
    run = load_log(tmp_path, content, name)
    assert get_column(run, "loss") == [3, 2, 1] and get_best_point(run) == (1.5, 1, 1)


def test_log_of_validation_only_has_metrics_and_no_steps(tmp_path):
    run = load_log(tmp_path, "epoch,val_loss\n0,2\n1,1\n2,3\n")
    assert get_best_point(run) == (1, 1, 1) and run.to_frame().empty


def test_ultralytics_events_count_epochs(tmp_path):
    tags = ("train/box_loss", "train/cls_loss", "val/box_loss", "val/cls_loss")
    write_scalars(tmp_path, [(tag, epoch, 1 + abs(epoch - 2)) for epoch in (1, 2, 3) for tag in tags])
    run = wc.load_run(tmp_path)
    assert get_column(run, "loss") == [4, 2, 4] and get_best_point(run) == (2, 2, 2)


def test_mmengine_validation_rows_follow_the_training_step(tmp_path):
    rows = []
    for epoch, accuracy in ((1, 40), (2, 70), (3, 60)):
        rows += [{"lr": 0.1, "data_time": 0.1, "loss": 1, "time": 0.2, "epoch": epoch, "step": 50 * epoch}]
        rows += [{"accuracy/top1": accuracy, "data_time": 0.1, "time": 0.2, "step": epoch}]
    run = load_log(tmp_path, format_json_lines(*rows), "scalars.json")
    assert get_best_point(run, "accuracy/top1") == (70, 100, 2) and run.notes == []


def test_trainer_directory_opens_its_last_checkpoint(tmp_path):
    history = [{"step": 10 * i, "epoch": i / 2, "loss": 1, "eval_loss": abs(i - 3)} for i in range(1, 11)]
    for count in (9, 10):
        (directory := tmp_path / f"checkpoint-{10 * count}").mkdir()
        state = {"log_history": history[:count], "train_batch_size": 4}
        (directory / "trainer_state.json").write_text(json.dumps(state))
    run = wc.load_run(tmp_path)
    assert run.status().steps == 100 and get_best_point(run) == (0, 30, 1.5)
    assert run.config == {"loader.batch_size": 4}


def write_scalars(directory, points, **options):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(directory, **options) as writer:
        for tag, step, value, *walltime in points:
            writer.add_scalar(tag, value, step, *walltime)


@pytest.mark.parametrize("purge_step", [None, 5])
def test_tensorboard_restart_replaces_the_later_steps(tmp_path, purge_step):
    first = [("loss", step, 2 if step < 7 else math.nan) for step in range(9)]
    write_scalars(tmp_path, [*first, ("val_loss", 8, 0.5)], filename_suffix=".a")
    (file,) = tmp_path.iterdir()
    file.rename(tmp_path / "events.out.tfevents.0")
    write_scalars(tmp_path, [("loss", step, 1) for step in range(5, 8)], purge_step=purge_step)
    run = wc.load_run(tmp_path)
    assert run.to_frame()["loss"].tolist() == [2] * 5 + [1] * 3 and "step 5" in run.notes[0]
    assert get_metric(run, "val_loss") == ([] if purge_step else [[8, 0.5]])


def test_tensorboard_splits_and_epoch_indexed_validation(tmp_path):
    write_scalars(tmp_path / "train", [("loss", step, 1, 1e9 + step) for step in range(30)])
    write_scalars(tmp_path / "validation", [("loss", i, abs(i - 1), 1e9 + 9.5 + 10 * i) for i in range(3)])
    assert get_best_point(wc.load_run(tmp_path)) == (0, 19, 1)


def test_tensorboard_download_is_named_by_its_tag(tmp_path):
    with pytest.raises(RunFileError, match="no training loss was found among 'accuracy'"):
        load_log(tmp_path, "Wall time,Step,Value\n1700000000,1,0.5\n", "run-a-tag-accuracy.csv")
    assert get_column(load_log(tmp_path, "[[1700000000, 1, 0.5]]", "a.json"), "loss") == [0.5]


def test_dmon_with_dates_and_repeated_header(tmp_path):
    header = "#Date  Time  gpu  pwr gtemp mtemp  sm  fb tviol\n#YYYYMMDD HH:MM:SS Idx W C C % MB bool\n"
    first = " 20250131 23:59:59    0  212    71     -   97  100     1 \n"
    run = load_log(tmp_path, header + first + header + first.replace("0131 23:59:59", "0201 00:00:01"))
    frame = run.hardware_frame()
    assert frame[["time", "power_w", "temperature_c", "utilization", "used_bytes"]].values.tolist() == [
        [time_s, 212, 71, 97, 100 * 2**20] for time_s in (0, 2)
    ]
    assert frame.throttle_reasons.tolist() == ["thermal"] * 2


@pytest.mark.parametrize(
    "timestamps",
    [
        ("1764189075", "1764189135"),
        ("1764189075000", "1764189135000"),
        ("23:59:30", "00:00:30"),
        ("01.02.2025 23:59:30", "02.02.2025 00:00:30"),
        ("6/13/2025 1:00:00 PM", "6/13/2025 1:01:00 PM"),
        ("2025/06/13 00:27:52.195", "2025/06/13 00:28:52.195"),
    ],
)
def test_timestamp_forms(tmp_path, timestamps):
    content = "timestamp,memory.used\n" + "".join(f"{timestamp},1\n" for timestamp in timestamps)
    assert load_log(tmp_path, content + timestamps[1][:5]).hardware_frame().time.tolist() == [0, 60]


def test_gpus_without_an_index_are_separated(tmp_path):
    lines = [f"2025/06/13 00:00:0{s}.00{gpu}, {40 + gpu}\n" for s in range(4) for gpu in range(3)]
    run = load_log(tmp_path, "timestamp, temperature.gpu\n" + "".join(lines))
    assert run.hardware_frame().groupby("device").temperature_c.mean().tolist() == [40, 41, 42]
    assert "groups of 3" in run.notes[0]


@pytest.mark.parametrize(
    ("newline", "field", "value", "codes"),
    [
        ("\n", "name", "NVIDIA GeForce RTX 4090", []),
        ("\r\n", "name", "NVIDIA GeForce RTX 4090", ["vram_spill"]),
        ("\r\n", "name", "NVIDIA H100 80GB HBM3", []),
        ("\n", "driver_model.current", "WDDM", ["vram_spill"]),
        ("\r\n", "driver_model.current", "[N/A]", []),
        ("\r\n", "power.limit [W]", "110.00 W", []),
        ("\n", "clocks_throttle_reasons.sw_thermal_slowdown", "Active", ["thermal_throttle"]),
        ("\n", "clocks_event_reasons.hw_slowdown", "Not Active", []),
    ],
)
def test_full_cool_gpu_is_judged_by_its_platform_and_limits(tmp_path, newline, field, value, codes):
    header = f"timestamp, temperature.gpu, utilization.gpu, memory.used, memory.total, power.draw, {field}"
    lines = [header, *(f"{1764189075 + second}, 50, 100, 990, 1000, 100, {value}" for second in range(30))]
    assert [issue.code for issue in load_log(tmp_path, newline.join([*lines, ""])).issues] == codes


@pytest.mark.parametrize("name", ["timm-healthy.csv", "yolo-no-labels.csv", "hf-sft-overfits.json"])
def test_field_log_has_a_best_epoch(name):
    assert wc.load_run(get_field_file(f"logs/{name}")).get_best().epoch is not None


JSON_VALUES = (
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["val", "x", "1", [1]])
)
JSON_KEYS = st.sampled_from(["step", "epoch", "loss", "val_loss", "time", "mode", "run", "a - loss", "lr"])


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150, derandomize=True)
@given(st.lists(st.dictionaries(JSON_KEYS, JSON_VALUES), max_size=5))
def test_arbitrary_json_lines_load_or_raise_run_file_error(tmp_path, rows):
    try:
        run = load_log(tmp_path, format_json_lines({"loss": 1}, *rows), "log.jsonl")
    except RunFileError as error:
        assert "log.jsonl" in str(error)
    else:
        assert np.isfinite(run.to_frame().step).all() and np.isfinite(run.metric_frame().step).all()


@pytest.mark.parametrize(
    ("header", "severity"),
    [
        ("Epoch,Training Loss,Validation Loss,Accuracy", "info"),
        ("epoch,train/box_loss,val/box_loss,metrics/mAP50(B)", "info"),
        ("epoch,loss,val_loss,accuracy", "warning"),
        ("epoch,train_loss,val_loss,train_accuracy", "warning"),
    ],
)
def test_improving_metric_with_no_split_name_may_be_validation(tmp_path, header, severity):
    rows = [f"{i},{2 * 0.9**i},{1 + abs(i - 8) / 20},{0.5 + i / 100}" for i in range(30)]
    (path := tmp_path / "log.csv").write_text("\n".join([header, *rows, ""]))
    assert [(each.code, each.severity) for each in wc.load_run(path).issues] == [("overfitting", severity)]


def test_current_steps_is_the_step_and_total_steps_is_not(tmp_path):
    lines = [f'{{"current_steps": {step}, "total_steps": 30, "loss": 1.5}}\n' for step in (10, 20, 30)]
    (path := tmp_path / "trainer_log.jsonl").write_text("".join(lines))
    assert wc.load_run(path).to_frame().step.tolist() == [10, 20, 30]
