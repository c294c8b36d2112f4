"""Tests once, on a few samples, that a model's micro-batches add up to its output for the whole batch."""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wincore_nb._torch import private_api
from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb._torch.rng_state import preserve_rng_state
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.diagnostics.probes.dispatch import hide_from_probes
from wincore_nb.record.redaction import describe_exception
from wincore_nb.tune.memory.batch_splitting import BatchArguments, list_output_parts
from wincore_nb.tune.memory.checkpointing import preserve_buffers
from wincore_nb.tune.memory.micro_batch_runner import (
    LossWeightingError,
    MicroBatchRunner,
    SplitModel,
    SplitSettings,
)
from wincore_nb.tune.memory.scalar_formula import ScalarRule
from wincore_nb.tune.update_error import disable_dropout

_MAX_TEST_SIZE = 3  # of a micro-batch; the test has a second, smaller one
_MIN_TOLERANCE, _TOLERANCE_EPSILONS = 2e-3, 8  # the first covers TF32
_MIN_RULE_ERROR = 0.25
_MAX_COMPARED_VALUES = 8192  # about, of each output
_RANDOM_NAMES = frozenset(
    {"rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "normal", "uniform", "bernoulli"}
)
_RANDOM_VALUE = 0.75  # it is 0 as an integer
BATCH_NORM_REASON = "batch norm would compute its statistics on each micro-batch"


def uses_batch_statistics(model: nn.Module) -> bool:
    layers = (each for each in model.modules() if isinstance(each, private_api.BatchNormBase))
    return any(each.training or each.running_mean is None for each in layers)


def calibrate_split(
    model: SplitModel, arguments: BatchArguments, size: int, allow_mixing: bool
) -> SplitSettings:
    """Return the settings under which micro-batches of `size` reproduce the output of a larger batch.

    Raises:
        ValueError: No settings do, and `allow_mixing` is false.
    """
    __tracebackhide__ = True
    if uses_batch_statistics(model.module) and not allow_mixing:
        raise _create_mixing_error(BATCH_NORM_REASON)
    try:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            hide_from_probes(),
            preserve_rng_state(),
            disable_dropout(model.module),
        ):
            settings, error, tolerance = _run_largest_test(model, arguments, size)
    except Exception as failure:  # an error that is not the test's own is raised again by the real call
        if not allow_mixing:
            message = "split_batches could not test whether the model mixes samples"
            warnings.warn(f"{message}: {describe_exception(failure)}", RuntimeWarning, stacklevel=2)
        return SplitSettings()
    if error > tolerance and not allow_mixing:
        amount = f"by {error:.1%}" if math.isfinite(error) else "in shape or formula"
        raise _create_mixing_error(
            f"on the first few samples they change it {amount}, so the model mixes samples, or "
            f"dim={arguments.dim} is not its batch dimension"
        )
    return settings


def _run_largest_test(
    model: SplitModel, arguments: BatchArguments, size: int
) -> tuple[SplitSettings, float, float]:
    """Test two unequal micro-batches or, if memory runs out, two single samples."""
    if size > 1:
        size = min(size, _MAX_TEST_SIZE)
        with suppress(torch.OutOfMemoryError):
            samples = arguments.select_arguments(0, min(arguments.batch_size, 2 * size - 1))
            return _SplitTest(model, samples).select_settings(size)
    return _SplitTest(model, arguments.select_arguments(0, 2)).select_settings(1)


def _create_mixing_error(reason: str) -> ValueError:
    return ValueError(
        f"Micro-batches would not give the model's output for the whole batch: {reason}. Pass "
        "allow_mixing=True to split_batches to accept a different gradient, or use checkpoint_layers."
    )


class _SampledPart(NamedTuple):
    shape: torch.Size
    values: Tensor


def _sample_part(part: Tensor) -> _SampledPart:
    return _SampledPart(
        part.shape, part.flatten()[:: part.numel() // _MAX_COMPARED_VALUES | 1].to("cpu", copy=True)
    )


class _SplitTest:
    """Compares the output for all of `samples` with that of their micro-batches."""

    def __init__(self, model: SplitModel, samples: BatchArguments) -> None:
        self._model, self._samples, self._mode = model, samples, _RepeatableMode()
        self._has_variable_count = False
        self._expected = self._compute_parts(samples.batch_size, SplitSettings(ScalarRule.SAMPLE_MEANS))

    def select_settings(self, size: int) -> tuple[SplitSettings, float, float]:
        """Return the best settings for micro-batches of `size`, their relative error, and its tolerance."""
        is_scalar = [not each.shape for each in self._expected]
        settings = SplitSettings(has_scalars=any(is_scalar), has_only_scalars=all(is_scalar))
        rules = list(ScalarRule) if any(is_scalar) else [settings.rule]
        errors = {rule: self._measure_error(size, settings._replace(rule=rule)) for rule in rules}
        tolerance = max(_MIN_TOLERANCE, _TOLERANCE_EPSILONS * self._mode.max_epsilon)
        min_error = min(errors.values())
        # If the model mixes samples, only a much larger error shows that a rule is wrong.
        max_error = tolerance if min_error <= tolerance else max(_MIN_RULE_ERROR, 2 * min_error)
        rule = next(each for each in rules if errors[each] <= max_error)
        if errors[rule] > tolerance and self._measure_error(self._samples.batch_size, settings) > tolerance:
            raise RuntimeError("its output differs between identical calls.")
        allows_opaque_terms = (
            errors.get(ScalarRule.SAMPLE_MEANS, 0) <= max_error and not self._has_variable_count
        )
        return settings._replace(rule=rule, allows_opaque_terms=allows_opaque_terms), errors[rule], tolerance

    def _compute_parts(self, size: int, settings: SplitSettings) -> list[_SampledPart]:
        runner = MicroBatchRunner(self._model, self._samples.copy_tensors(), size, settings)
        with preserve_buffers(self._model.module), self._mode:
            output = runner.compute_output()
        self._has_variable_count |= runner.has_variable_count
        return list(map(_sample_part, list_output_parts(output)))

    def _measure_error(self, size: int, settings: SplitSettings) -> float:
        with suppress(LossWeightingError):
            actual = self._compute_parts(size, settings)
            if [each.shape for each in actual] == [each.shape for each in self._expected]:
                return max(
                    (
                        _compute_relative_error(x.values, y.values)
                        for x, y in zip(actual, self._expected, strict=True)
                    ),
                    default=0.0,
                )
        return math.inf


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():  # rounding may change an argmax
        return 0.0
    actual, expected = (torch.where(expected.isfinite(), each, 0).float() for each in (actual, expected))
    error = float((actual - expected).norm() / expected.norm().clamp(min=torch.finfo().eps))
    return math.inf if math.isnan(error) else error


class _RepeatableMode(TorchFunctionMode):
    """Replaces random numbers with a constant, which is the same for a sample in any micro-batch.

    Attributes:
        max_epsilon: The rounding error of the least precise type that was computed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.max_epsilon = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), complete_kwargs(function, kwargs)
        if "dropout" in name and args:
            return args[0]
        result = function(*args, **(kwargs | {"dropout_p": 0.0} if "dropout_p" in kwargs else kwargs))
        if name in _RANDOM_NAMES:
            result.fill_(1 if name == "bernoulli" else _RANDOM_VALUE)
        for each in list_tensors(result):
            if each.is_floating_point():
                self.max_epsilon = max(self.max_epsilon, torch.finfo(each.dtype).eps)
        return result
