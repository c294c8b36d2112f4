"""Compares one update under a recipe with one update of the unmodified step."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import repeat

import torch
from torch import nn

from wincore_nb.tune import update_error
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_runner import RecipeRunner, retry_if_loop_finishes

_MAX_JITTER_DRAWS = 5


class DriftChecker:
    """Samples updates with `runner`, and caches those of the unmodified step."""

    def __init__(self, runner: RecipeRunner) -> None:
        self._runner = runner
        self._baseline_updates: dict[tuple[bool, float, int], update_error.UpdateSample] = {}

    def measure_drift(self, recipe: Recipe) -> tuple[update_error.Drift, float | None, str | None]:
        """Compare one update under `recipe` with one update of the unmodified step.

        Returns:
            The drift; the gradient drift caused by rounding alone; and an error message, or None if the
            drift is within tolerance.
        """
        has_old_samples = bool(self._baseline_updates) and not self._runner.loop.has_stable_baseline
        drift, rounding_drift, drift_error = self._compare_updates(recipe)
        if drift_error and has_old_samples:  # the unmodified update may have changed since they were taken
            self._baseline_updates.clear()
            return self._compare_updates(recipe)
        return drift, rounding_drift, drift_error

    def _compare_updates(self, recipe: Recipe) -> tuple[update_error.Drift, float | None, str | None]:
        loop = self._runner.loop
        # Disabling dropout in compiled code would compile it a second time.
        disables_dropout = not ("compile" in recipe or loop.inspection.is_compiled)
        uses_half_precision = "amp" in recipe or loop.inspection.uses_half_precision
        # The rounding error of bf16, of TF32, or of accumulated fp32 operations.
        jitter_fraction = 2**-8 if uses_half_precision else 2**-11 if loop.device.type == "cuda" else 2**-18
        expected = self.get_baseline_update(disables_dropout)
        actual = self._sample_update(recipe, disables_dropout)
        rounding_drifts = []
        for draw_index in range(1, _MAX_JITTER_DRAWS + 1):  # a single draw may underestimate the drift
            jittered = self.get_baseline_update(disables_dropout, jitter_fraction, draw_index)
            rounding_drifts.append(update_error.Drift.from_samples(jittered, expected))
            if not (drift_error := update_error.find_drift_error(actual, expected, rounding_drifts)):
                break
        return update_error.Drift.from_samples(actual, expected), rounding_drifts[0].gradient, drift_error

    def get_baseline_update(
        self, disables_dropout: bool, jitter_fraction: float = 0.0, draw_index: int = 0
    ) -> update_error.UpdateSample:
        """Return a cached sample of one update of the unmodified step, optionally with jittered weights."""
        if (key := (disables_dropout, jitter_fraction, draw_index)) not in self._baseline_updates:
            self._baseline_updates[key] = self._sample_update(Recipe(), *key)
        return self._baseline_updates[key]

    @retry_if_loop_finishes
    def _sample_update(
        self, recipe: Recipe, disables_dropout: bool, jitter_fraction: float = 0.0, draw_index: int = 0
    ) -> update_error.UpdateSample:
        loop = self._runner.loop

        def sample_update() -> update_error.UpdateSample:
            loop.prepare_update()
            with self._runner.apply_recipe(recipe) as applied, ExitStack() as stack:
                models = nn.ModuleList(loop.models)
                if disables_dropout:
                    stack.enter_context(update_error.disable_dropout(models))
                if jitter_fraction:
                    # A loop with no loader may draw its batch with the CPU's generator.
                    with torch.random.fork_rng(devices=[]) if loop.loader is None else nullcontext():
                        update_error.jitter_weights(loop.weights, jitter_fraction, draw_index)
                step = partial(applied.run_step, repeat(applied.batches[0]))
                return update_error.sample_update(step, models, loop.weights, loop.inspection.optimizers)

        return loop.sample_complete_update(sample_update)
