"""Chooses the line to edit when the workers of a DataLoader yield the same samples."""

from __future__ import annotations

import ast

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.definitions import find_live_definition, find_member
from wincore_nb.diagnostics.probes.provenance.searches import find_only_line, get_line, is_call_of
from wincore_nb.diagnostics.probes.provenance.source_file import get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import UserProgram


def find_iteration_line(dataset: object) -> SourceLine | None:
    """Return the first statement of the dataset's `__iter__` that loops, yields or returns."""
    program = UserProgram(capture_stack())
    owner = find_live_definition(program, type(dataset))
    if not (method := owner and find_member(program, owner, "__iter__")):
        return None
    nodes = method.code.list_descendants()
    kinds = (ast.For, ast.Return, ast.Yield, ast.YieldFrom)
    return get_line(next((e for e in nodes if isinstance(e.node, kinds) and program.is_reachable(e)), None))


def find_seed_line(worker_init_fn: object) -> SourceLine | None:
    """Return the line of `worker_init_fn` that sets a seed."""
    function = find_live_definition(UserProgram(capture_stack()), worker_init_fn)
    nodes = function.iter_descendants() if function else ()
    return get_line(next((each for each in nodes if is_call_of(each, "seed", "manual_seed")), None))


def find_generator_line(name: str) -> SourceLine | None:
    """Return the line that assigns the random generator `name`, a variable or an attribute."""
    return find_only_line(
        capture_stack(), lambda each: each.is_assignment_target and get_last_name(each.node) == name
    )
