"""Gives each validation set its own metric name, so that a final test does not enter the validation curve."""

from __future__ import annotations

from dataclasses import dataclass

from wincore_nb.diagnostics.probes.validation.loader_samples import LoaderSamples
from wincore_nb.diagnostics.probes.validation.validation_sets import EvaluatedSet
from wincore_nb.record.metric_names import VALIDATION_LOSS

_MAX_DATASETS = 4


@dataclass(eq=False)
class _Dataset:
    evaluated: EvaluatedSet
    sample_count: int
    name: str
    last_step: int | None = None
    is_repeated: bool = False  # whether two passes had the same samples
    has_fixed_size: bool = True  # unlike sampled neighborhoods of a graph

    def has_same_samples(self, samples: LoaderSamples | None, sample_count: int) -> bool:
        known = self.evaluated.samples
        # A much shorter pass, such as one batch for a plot, would be a spike in the curve.
        if known is None or samples is None or 2 * sample_count < self.sample_count:
            return False
        return samples is known or bool(samples.is_drawn_from(known) and known.is_drawn_from(samples))

    def may_be_rebuilt_as(self, evaluated: EvaluatedSet, sample_count: int) -> bool:
        """Return whether a loop that creates its validation set for each pass may have replaced this one."""
        samples, known = evaluated.samples, self.evaluated.samples
        if sample_count != self.sample_count or evaluated.split != self.evaluated.split:
            return False
        if known is None or samples is None:
            return evaluated.split != "unknown" or evaluated.site_key == self.evaluated.site_key
        if not known.is_alive:
            return True
        # A random subset of one dataset may be drawn anew, whereas another dataset is another split.
        is_other_dataset = samples.split == "unknown" and samples.is_drawn_from(known) is None
        return not (self.is_repeated or is_other_dataset)


class ValidationLossNames:
    """Names the first set of one model "val_loss", and the others "val_loss_2", "val_loss_3" and so on.

    Those that may hold training samples are "dataset1_loss", "dataset2_loss" and so on instead.
    """

    def __init__(self) -> None:
        self._datasets: list[_Dataset] = []

    def choose_name(self, step: int, evaluated: EvaluatedSet, sample_count: int) -> str | None:
        """Return the name for a set that was evaluated after `step`, or None if there are too many sets."""
        samples = evaluated.samples
        available = [each for each in self._datasets if each.last_step != step]
        matches = [each for each in available if each.has_same_samples(samples, sample_count)]
        if not any(each.has_same_samples(samples, sample_count) for each in self._datasets):
            matches = [each for each in available if each.may_be_rebuilt_as(evaluated, sample_count)]
        if matches:
            dataset = matches[0]
            dataset.is_repeated = dataset.has_same_samples(samples, sample_count)
            dataset.has_fixed_size &= sample_count == dataset.sample_count
        elif len(self._datasets) < _MAX_DATASETS:
            dataset = _Dataset(evaluated, sample_count, self._create_name(evaluated))
            self._datasets.append(dataset)
        else:
            return None
        dataset.evaluated, dataset.sample_count, dataset.last_step = evaluated, sample_count, step
        return dataset.name

    def find_min_sample_count(self, evaluated: EvaluatedSet) -> int | None:
        """Return the size that a whole pass has at least, if the same loader or calls have had one."""
        counts = {
            (each.evaluated.samples, each.evaluated.site_key): each.sample_count if each.has_fixed_size else 0
            for each in self._datasets
        }
        return counts.get((evaluated.samples, evaluated.site_key))

    def _create_name(self, evaluated: EvaluatedSet) -> str:
        count = sum(each.name.startswith(VALIDATION_LOSS) for each in self._datasets)
        if evaluated.is_unidentified:
            return f"dataset{len(self._datasets) - count + 1}_loss"
        return f"{VALIDATION_LOSS}_{count + 1}" if count else VALIDATION_LOSS
