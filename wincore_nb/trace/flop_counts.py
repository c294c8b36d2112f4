"""Estimates the FLOPs and the minimum memory traffic of an operator from its input shapes and dtypes."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import reduce
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import msgspec

# The profiler's C++ type name -> torch dtype name and element size in bytes.
_DTYPES = {
    "double": ("float64", 8),
    "float": ("float32", 4),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "c10::Float8_e4m3fn": ("float8_e4m3fn", 1),
    "c10::Float8_e5m2": ("float8_e5m2", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    **dict.fromkeys(("long int", "long", "long long", "__int64"), ("int64", 8)),
    "int": ("int32", 4),
    **dict.fromkeys(("short int", "short"), ("int16", 2)),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}
# An operator has no formula, or its inputs are missing or unexpected.
_ESTIMATION_ERRORS = (
    *(StopIteration, ValueError, TypeError, LookupError),
    *(ArithmeticError, AttributeError, msgspec.MsgspecError),
)


class OperatorCost(NamedTuple):
    """The estimated cost of one operator call. An unknown value is None."""

    flops: float | None = None
    moved_bytes: float | None = None
    dtype: str | None = None


class _OperatorInputs(NamedTuple):
    """The recorded arguments of one operator call. Each list has one element per argument."""

    shapes: list[Any]
    element_bytes: list[int]  # 0 for an argument that is not a tensor
    values: list[str]

    def count_bytes(self, *indices: int) -> int:
        return sum(self.element_bytes[i] and self.element_bytes[i] * prod(self.shapes[i]) for i in indices)

    def count_all_bytes(self) -> int:
        return self.count_bytes(*range(len(self.element_bytes)))

    def parse_value(self, index: int) -> Any:
        return msgspec.json.decode(self.values[index].lower())


# Returns the FLOPs and the bytes read and written.
CostFormula = Callable[[_OperatorInputs], tuple[float | None, float | None]]


def _create_matmul_formula(left_index: int) -> CostFormula:
    """Return the formula of a matrix multiplication whose left operand is argument `left_index`."""

    def estimate_cost(call: _OperatorInputs) -> tuple[float, float]:
        left, right = call.shapes[left_index : left_index + 2]
        output_count = prod(left[:-1]) * right[-1]
        output_bytes = output_count * call.element_bytes[left_index]
        return 2 * output_count * left[-1], call.count_all_bytes() + output_bytes

    return estimate_cost


def _estimate_convolution(call: _OperatorInputs) -> tuple[float, float]:
    (batch, _, *sizes), weight = call.shapes[:2]
    stride, padding, dilation, transposed, output_padding, groups = map(call.parse_value, range(3, 9))
    settings = [
        values * len(sizes) if len(values) == 1 else values
        for values in (stride, padding, dilation, output_padding)
    ]
    output_positions = prod(
        (size - 1) * s - 2 * p + d * (k - 1) + e + 1
        if transposed
        else (size + 2 * p - d * (k - 1) - 1) // s + 1
        for size, k, s, p, d, e in zip(sizes, weight[2:], *settings, strict=True)
    )
    channels = weight[1] * groups if transposed else weight[0]
    flops = 2 * batch * prod(weight) * (prod(sizes) if transposed else output_positions)
    return flops, call.count_all_bytes() + batch * channels * output_positions * call.element_bytes[0]


def _estimate_convolution_backward(call: _OperatorInputs) -> tuple[float, float]:
    gradient, input_shape, weight = call.shapes[:3]
    for_input, for_weight, _ = call.parse_value(10)
    is_transposed = call.parse_value(7)
    gradient_count = for_input + for_weight
    position_count = prod((input_shape if is_transposed else gradient)[2:])
    flops = 2 * input_shape[0] * prod(weight) * position_count * gradient_count
    return flops, call.count_bytes(0) + call.count_bytes(1, 2) * gradient_count


def _create_attention_formula(backward: bool) -> CostFormula:
    def estimate_cost(call: _OperatorInputs) -> tuple[float, float]:
        query, key, value = call.shapes[backward : backward + 3]
        score_count = prod(query[:-1]) * key[-2]
        # The first flag is is_causal, except in forward operators that take compute_log_sumexp before it.
        flags = [text == "True" for text in call.values if text in ("True", "False")]
        has_log_sumexp_flag = (
            not backward and call.values[4:5] in (["True"], ["False"]) and "." in call.values[5]
        )
        is_causal = flags[has_log_sumexp_flag : has_log_sumexp_flag + 1] == [True]
        if is_causal and query[-2] == key[-2]:
            score_count /= 2
        inputs = call.count_bytes(*range(backward, backward + 3))
        output = call.count_bytes(0) * value[-1] / query[-1]
        if backward:  # the scores are computed again
            return 2 * score_count * (3 * query[-1] + 2 * value[-1]), 2 * inputs + 2 * call.count_bytes(0)
        return 2 * score_count * (query[-1] + value[-1]), inputs + output

    return estimate_cost


def _estimate_elementwise(call: _OperatorInputs) -> tuple[float, float]:
    shapes = [
        shape[::-1] for shape, size_bytes in zip(call.shapes, call.element_bytes, strict=True) if size_bytes
    ]
    count = prod(reduce(lambda a, b: list(map(max, zip_longest(a, b, fillvalue=1))), shapes))
    return count, call.count_all_bytes() + count * call.element_bytes[0]


def _create_per_element_formula(flops_per_element: int, memory_passes: int) -> CostFormula:
    """Return a formula that is proportional to the size of the first input."""
    return lambda call: (flops_per_element * prod(call.shapes[0]), memory_passes * call.count_bytes(0))


_NORM_OPERATORS = "(native|cudnn|miopen)_batch_norm|native_(layer|group)_norm"
# These operators include the time of their children, which are backend-specific names for the same work.
_INCLUSIVE_FORMULAS: dict[str, CostFormula] = {
    "mm|bmm|_scaled_mm|_int_mm": _create_matmul_formula(0),
    "addmm|baddbmm|_addmm_activation": _create_matmul_formula(1),
    "convolution": _estimate_convolution,
    "convolution_backward": _estimate_convolution_backward,
    r"_scaled_dot_product_\w+_attention(_for_cpu)?": _create_attention_formula(False),
    r"_scaled_dot_product_\w+_attention(_for_cpu)?_backward": _create_attention_formula(True),
    _NORM_OPERATORS: _create_per_element_formula(7, 2),
    f"({_NORM_OPERATORS})_backward": _create_per_element_formula(11, 3),
    "_(log_)?softmax": _create_per_element_formula(5, 2),
    "_(log_)?softmax_backward_data": _create_per_element_formula(4, 3),
    "sum|mean|amax|amin|linalg_vector_norm": _create_per_element_formula(1, 1),
    "(add|sub|rsub|mul|div|neg|abs|pow|exp|log|sqrt|rsqrt|reciprocal|sin|cos|tanh|sigmoid|relu|gelu|silu|clamp"
    "|clamp_min|clamp_max|hardtanh|leaky_relu|lerp|addcmul|addcdiv|maximum|minimum|masked_fill)_?"
    "|(threshold|gelu|silu|tanh|sigmoid|hardtanh|leaky_relu)_backward": _estimate_elementwise,
}
_OTHER_FORMULAS: dict[str, CostFormula] = {
    "aten::copy_": lambda call: (0, call.count_all_bytes()),
    "aten::fill_": _create_per_element_formula(0, 1),
    r"triton_(poi|red|per)_\w+": lambda call: (None, call.count_all_bytes() or None),
}
_INCLUSIVE_PATTERNS = {
    re.compile(f"aten::({names})"): formula for names, formula in _INCLUSIVE_FORMULAS.items()
}
_ALL_PATTERNS = _INCLUSIVE_PATTERNS | {
    re.compile(names): formula for names, formula in _OTHER_FORMULAS.items()
}


def is_inclusive_operator(name: str) -> bool:
    """Return whether the time of nested operators is attributed to the operator `name`."""
    return any(pattern.fullmatch(name) for pattern in _INCLUSIVE_PATTERNS)


def estimate_operator_cost(name: str, inputs: tuple[bytes, bytes, bytes]) -> OperatorCost:
    """Estimate the cost of one call. `inputs` is the JSON of its shapes, dtypes and scalar values."""
    dtype = None
    try:
        shapes, types, values = (msgspec.json.decode(part or b"[]") for part in inputs)
        dtypes = [_DTYPES.get(kind, ("", 0)) for kind in types]
        names = [name for name, _ in dtypes if name]
        dtype = next((name for name in names if "float" in name), names[0] if names else None)
        formula = next(formula for pattern, formula in _ALL_PATTERNS.items() if pattern.fullmatch(name))
        if dtype is None:
            return OperatorCost()
        flops, moved_bytes = formula(
            _OperatorInputs(shapes, [size_bytes for _, size_bytes in dtypes], values)
        )
        return OperatorCost(
            None if flops is None else float(flops),
            None if moved_bytes is None else float(moved_bytes),
            dtype,
        )
    except _ESTIMATION_ERRORS:
        return OperatorCost(dtype=dtype)
