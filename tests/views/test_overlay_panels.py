"""Charts that overlay several runs."""

import numpy as np
import pytest

from wincore_nb.views.overlay_panels import build_overlay_panels
from wincore_nb.views.panel import BLUE, PanelSeries


@pytest.mark.parametrize(
    ("ranking_metric", "expected_titles"),
    [("val_loss", ["val_loss", "eval_f1"]), ("eval_runtime", ["eval_runtime", "val_loss", "eval_f1"])],
)
def test_trainer_counter_is_charted_only_if_it_ranks_the_runs(ranking_metric, expected_titles):
    names = ["eval_runtime", "eval_f1", "train_samples_per_second", "total_flos", "val_loss"]
    line = PanelSeries("line", "run", BLUE, np.arange(2.0), np.ones(2))
    panels = build_overlay_panels([{f"metric:{name}": [line] for name in names}], ranking_metric, 24)
    assert [panel.title for panel in panels] == expected_titles
