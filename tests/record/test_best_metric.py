"""The best value of a metric, and what is inferred from its name."""

import numpy as np
import pytest

from wincore_nb.record import Record, Rows, TableSchema
from wincore_nb.record.best_metric import get_best
from wincore_nb.record.metric_names import find_primary_metric, infer_mode
from wincore_nb.record.schema import METRIC_COLUMNS


def create_record(name, values, chunk_count=1):
    steps, record = np.arange(len(values)), Record()
    table = TableSchema("metrics", name, METRIC_COLUMNS)
    rows = Rows.from_columns(table, len(values), {"step": steps, "epoch": steps // 10, "value": values})
    for chunk in np.array_split(rows.values, chunk_count):
        record.add(Rows(table, chunk))
    return record


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "val_loss Loss/test valLoss dice_loss top1_error eval_wer val/RMSE perplexity cross_entropy"),
        ("max", "val_acc eval_f1 acc@5 metrics/mAP50-95(B) mIoU rollout/ep_rew_mean eval_rougeL r2 AUROC"),
        (None, "lr grad_norm loss_scale reward_std eval_runtime eval_samples_per_second entropy epoch"),
    ],
)
def test_infer_mode(mode, names):
    assert {name: infer_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("loss test_loss val/box_loss eval_loss eval_accuracy", "eval_loss"),
        ("val_loss_2 val_loss", "val_loss"),
        ("TrainLoss ValLoss", "ValLoss"),
        ("trainloss valloss", "valloss"),
        ("val_loss_step val_loss_epoch", "val_loss_epoch"),
        ("train_acc val_acc", "val_acc"),
        ("train/value_loss rollout/ep_rew_mean", "rollout/ep_rew_mean"),
        ("loss lr", None),
    ],
)
def test_find_primary_metric(names, expected):
    assert find_primary_metric(names.split()) == expected


@pytest.mark.parametrize("seed", range(10))
def test_best_is_first_finite_extreme_however_rows_are_chunked(seed):
    generator = np.random.default_rng(seed)
    values = generator.choice([np.nan, np.inf, -np.inf, *range(300)], 1000)
    record = create_record("eval_loss", values, int(generator.integers(1, 50)))
    finite = np.where(np.isfinite(values), values, np.nan)
    for mode, index in ((None, np.nanargmin(finite)), ("max", np.nanargmax(finite))):
        best = get_best(record, "val_loss", mode)
        assert (best.value, best.step, best.epoch) == (values[index], index, index // 10)
    assert record.metric_extremes["eval_loss"].last.step == 999


def test_get_best_errors():
    record = create_record("temperature", [np.nan])
    with pytest.raises(KeyError, match=r"no metric 'val_loss'.*temperature.*run\.log"):
        get_best(record, "val_loss", None)
    for mode, message in (
        (None, "cannot be inferred"),
        ("lowest", "mode must be"),
        ("min", "no finite value"),
    ):
        with pytest.raises(ValueError, match=message):
            get_best(record, "temperature", mode)
