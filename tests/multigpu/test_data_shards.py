"""A cell that cuts its data to one rank's shard leaves the notebook's data whole."""

import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import wincore_nb as wc
from tests.multigpu.test_changes import run_without_spawning
from wincore_nb.multigpu.ranks.data_shards import SHARD_REASON, mentions_rank


def create_namespace():
    rows = torch.arange(11.0)
    return {
        "Subset": Subset,
        "rows": rows,
        "dataset": TensorDataset(rows, rows),
        "frame": pd.DataFrame({"a": range(11)}),
        "files": list("abcdefghijk"),
        "holder": types.SimpleNamespace(rows=np.arange(11), epoch=0),
        "splits": {"train": rows},
    }


def count_rows(namespace):
    names = ("rows", "dataset", "frame", "files", "holder.rows", "splits['train']")
    return {len(eval(name, dict(namespace))) for name in names}


@pytest.mark.parametrize(
    "statement",
    [
        "rows = rows[0::2]",
        "rows = rows.chunk(2)[0]",
        "dataset = Subset(dataset, range(0, len(dataset), 2))",
        "dataset.tensors = tuple(tensor[:5] for tensor in dataset.tensors)",
        "frame = frame.iloc[0::2]",
        "files[:] = files[0::2]",
        "holder.rows = holder.rows[0::2]",
        "splits['train'] = splits['train'][0::2]",
    ],
)
def test_shard_is_listed_and_other_changes_are_applied(statement, tmp_path):
    result = run_without_spawning(
        f"{statement}; holder.epoch = 1", variables := create_namespace(), tmp_path, 2
    )
    assert list(result.not_returned.values()) == [SHARD_REASON]
    assert count_rows(variables) == {11} and variables["holder"].epoch == 1


def test_other_slices_and_new_variables_are_returned(tmp_path):
    result = run_without_spawning(
        "shard = rows[::2]; rows = rows[:9]", variables := create_namespace(), tmp_path, 2
    )
    assert not result.not_returned and (len(variables["shard"]), len(variables["rows"])) == (6, 9)


def test_only_code_that_names_the_rank_can_shard():
    assert mentions_rank("os.environ['LOCAL_RANK']", []) and not mentions_rank("ranking = rows[::2]", [])
    assert mentions_rank("train()", [lambda: torch.distributed.get_rank()])


@pytest.mark.slow
def test_two_ranks_leave_sharded_variable_whole():
    variables = {"rows": torch.arange(8)}
    wc.multigpu.run_cell("rows = rows[rank::world_size]; count = len(rows)", variables, 2, cpu=True)
    assert (len(variables["rows"]), variables["count"]) == (8, 4)
