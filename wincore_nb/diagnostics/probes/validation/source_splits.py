"""Reads which split a call evaluates from its source code. The names are matched, and never stored."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from itertools import zip_longest

from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import trace_value
from wincore_nb.diagnostics.probes.provenance.source_file import get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram
from wincore_nb.diagnostics.probes.validation.loader_samples import NamedSplit, classify_split

_MAX_INDEX_DEPTH = 2  # as in `labels[indices["val"]]`
_ABBREVIATION = re.compile(r"[xy]_?v|v_?[xy]|v_?loss(es)?", re.IGNORECASE)
_EVALUATION_WORD = re.compile("eval", re.IGNORECASE)
_PADDING_MASK_NAMES = ("valid", "valid_mask", "is_valid")
_CONTAINER_NODES = (ast.Tuple, ast.List, ast.Dict, ast.IfExp)


def classify_arguments(stack: CallStack) -> NamedSplit:
    """Return the split that the arguments of the innermost call derive from, as in `model(x_val.cuda())`."""
    program = UserProgram(stack)
    if not (call := program.call) or not isinstance(call.node, ast.Call):
        return "unknown"
    arguments = [*call.node.args, *(each.value for each in call.node.keywords)]
    split = _select_single_split(_classify_value(program, call.select_node(each)) for each in arguments)
    if split != "unknown":
        return split
    # A parameter cannot be followed into an unpacked argument, as in `evaluate(*splits["val"])`.
    caller_arguments = (e.select_node(a) for e in call.callers[:1] for a in getattr(e.node, "args", ()))
    unpacked = (each for each in caller_arguments if isinstance(each.node, ast.Starred))
    return _select_single_split(_classify_value(program, each) for each in unpacked)


def list_loop_variables(stack: CallStack) -> frozenset[str]:
    """Return the variables of the `for` loops and comprehensions around the calls of `stack`."""
    ancestors = (e for call in UserProgram(stack).calls for e in call.file.iter_ancestors(call.node))
    loops = (loop for each in ancestors for loop in getattr(each, "generators", [each]))
    targets = (each.target for each in loops if isinstance(each, (ast.For, ast.comprehension)))
    return frozenset(node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name))


def classify_result(stack: CallStack, training_stack: CallStack) -> NamedSplit:
    """Return the split that names the result of an evaluation, as in `val_loss = evaluate(x, y)`.

    Only the frame in which `stack` and `training_stack` diverge counts. A function that it calls may name
    its local variables alike for any data.
    """
    pairs = zip_longest(reversed(stack), reversed(training_stack))
    depth = next((index for index, (site, other) in enumerate(pairs) if site != other), 0)
    call = UserProgram(stack[::-1][depth : depth + 1]).call
    match call.statement if call else None:
        case ast.Assign(targets, value) if not isinstance(value, _CONTAINER_NODES):
            return _select_single_split(_list_splits(*targets, is_data=False))
        case ast.AugAssign(target) | ast.Expr(ast.Call(ast.Attribute(target, "append"))):
            return _select_single_split(_list_splits(target, is_data=False))
    return "unknown"


def _classify_value(program: UserProgram, code: CodeNode, depth: int = 0) -> NamedSplit:
    """Follow `code` back to a name of a split, and on through copies, since a parameter may misname it."""
    split: NamedSplit = "unknown"
    is_subset = is_iterated = False
    for step in trace_value(program, code):
        node = step.code.node
        is_iterated |= _is_iterable(step.code)
        if isinstance(node, _CONTAINER_NODES) and len(_list_splits(node)) > 1:
            return "unknown" if is_iterated else split
        # An index that is computed from another, as in `~val_mask`, may select the opposite rows.
        is_computed_index = depth and step.kind == "computation"
        is_derived = is_computed_index or (split != "unknown" and step.kind != "copy")
        if is_derived or _is_one_of_several_values(program, step.code):
            break
        if (selected := _classify_selector(program, step.code, depth)) != "unknown":
            return selected
        named = _classify_name(get_last_name(node), is_data=not depth)
        # A validation set is often a part of the data that is named for training.
        if named != "unknown" and not (is_subset and named == "training"):
            split = named
        is_subset |= step.kind in ("selection", "split")
    return split


def _classify_selector(program: UserProgram, code: CodeNode, depth: int) -> NamedSplit:
    """Return the split that an index or a string argument names, as in `y[val_mask]` or `load("val")`."""
    match code.node:
        case ast.Subscript(_, ast.Constant() as key):
            return _select_single_split(_list_splits(key))
        case ast.Subscript(_, ast.Tuple([index, *_])) | ast.Subscript(_, index):
            is_padding_mask = get_last_name(index) in _PADDING_MASK_NAMES
            is_variable = isinstance(index, (ast.Name, ast.Attribute, ast.Subscript))
            if is_variable and not is_padding_mask and depth < _MAX_INDEX_DEPTH:
                return _classify_value(program, code.select_node(index), depth + 1)
        case ast.Call(_, arguments, keywords):
            values = (*arguments, *(each.value for each in keywords))
            return _select_single_split(_list_splits(*(e for e in values if isinstance(e, ast.Constant))))
    return "unknown"


def _is_iterable(code: CodeNode) -> bool:
    """Return whether a `for` loop or a comprehension iterates over `code`."""
    return getattr(next(code.file.iter_ancestors(code.node), None), "iter", None) is code.node


def _is_one_of_several_values(program: UserProgram, code: CodeNode) -> bool:
    """Return whether `code` is appended to a list, or is in a branch that may not have been taken."""
    running = {node for call in program.calls for node in call.file.iter_ancestors(call.node)}
    ancestors = (each for each in code.file.iter_ancestors(code.node) if each not in running)
    return any(
        isinstance(each, (ast.If, ast.Match))
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Call))
        for each in ancestors
    )


def _list_splits(*roots: ast.AST, is_data: bool = True) -> set[NamedSplit]:
    """Return the splits that the variables, attributes and strings inside `roots` name."""
    nodes = (node for root in roots for node in ast.walk(root))
    names = (str(each.value) if isinstance(each, ast.Constant) else get_last_name(each) for each in nodes)
    return {split for name in names if (split := _classify_name(name, is_data)) != "unknown"}


def _classify_name(name: str, is_data: bool) -> NamedSplit:
    """Return the split of `name`. Unlike `x_eval`, `eval_loss` and `eval_indices` suit training data too."""
    name = name if is_data else _EVALUATION_WORD.sub("", name)
    return "validation" if _ABBREVIATION.fullmatch(name) else classify_split([name])


def _select_single_split(splits: Iterable[NamedSplit]) -> NamedSplit:
    known = {each for each in splits if each != "unknown"}
    return known.pop() if len(known) == 1 else "unknown"
