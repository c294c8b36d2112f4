"""Finds the split of evaluated tensors from the names that a loop with no DataLoader gives them."""

from __future__ import annotations

import re
from inspect import CO_OPTIMIZED
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wincore_nb._utils.frame_variables import iter_user_variables, read_frame_variable
from wincore_nb.diagnostics.probes.data.split_names import list_owner_names
from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, list_user_frames
from wincore_nb.diagnostics.probes.validation.batch_history import BatchHistory
from wincore_nb.diagnostics.probes.validation.loader_samples import NamedSplit, classify_split
from wincore_nb.diagnostics.probes.validation.source_splits import (
    classify_arguments,
    classify_result,
    list_loop_variables,
)

_SPLIT_VARIABLES = frozenset({"split", "phase"})
_SPLIT_TEXT = re.compile("train(ing)?|val(id(ation)?)?|eval|dev|test(ing)?", re.IGNORECASE)
_MAX_NAMED_SITES = 64


class SiteKey(NamedTuple):
    """Identifies one evaluation in each pass. The same calls may evaluate several splits in turn.

    Attributes:
        loop_split: What a variable indicates, as in `for split in ("train", "val")`.
        tensor_split: What the names of the evaluated tensor itself indicate.
    """

    stack: CallStack
    loop_split: NamedSplit
    tensor_split: NamedSplit


class SiteName(NamedTuple):
    """The split of an evaluation. `covers_all_batches` is False if only the first batch was named."""

    split: NamedSplit = "unknown"
    covers_all_batches: bool = False


class TensorSplits:
    """What one watch has learned about tensors and the calls that evaluate them.

    Attributes:
        training_batches: The inputs and targets of the inspected steps.
        training_stack: The calls around the latest inspected backward pass.
    """

    def __init__(self) -> None:
        self.training_batches = BatchHistory()
        self.training_stack: CallStack = ()
        self._tensor_splits = WeakIdKeyDictionary()
        self._site_names: dict[SiteKey, SiteName] = {}
        self._result_splits: dict[CallStack, NamedSplit] = {}
        self._loop_variables: dict[CallStack, frozenset[str]] = {}

    def identify_site(self, stack: CallStack, tensor: Tensor | None, reads_names: bool) -> SiteKey:
        """Return the key of a call on `tensor`. Without `reads_names`, only earlier passes' names apply."""
        loop_split = self._find_loop_split(stack)
        if tensor is None:
            return SiteKey(stack, loop_split, "unknown")
        if reads_names and tensor not in self._tensor_splits:
            names = [name for name, value in iter_user_variables() if value is tensor]
            self._tensor_splits[tensor] = classify_split(names)
        return SiteKey(stack, loop_split, self._tensor_splits.get(tensor, "unknown"))

    def name_site(self, key: SiteKey, tensor: Tensor | None) -> SiteName:
        """Return the split of the call in progress, whose first batch is `tensor`."""
        if key not in self._site_names and len(self._site_names) < _MAX_NAMED_SITES:
            self._site_names[key] = self._read_site_name(key, tensor)
        return self._site_names.get(key, SiteName())

    def name_result(self, stack: CallStack) -> NamedSplit:
        """Return the split that names the result of the evaluation at `stack`."""
        if stack not in self._result_splits and len(self._result_splits) < _MAX_NAMED_SITES:
            self._result_splits[stack] = classify_result(stack, self.training_stack)
        return self._result_splits.get(stack, "unknown")

    def _read_site_name(self, key: SiteKey, tensor: Tensor | None) -> SiteName:
        if key.loop_split != "unknown":
            return SiteName(key.loop_split, True)
        if key.tensor_split == "training":
            return SiteName("training", True)
        if (split := classify_arguments(key.stack)) != "unknown":
            return SiteName(split, True)
        owner_splits = map(classify_split, list_owner_names(tensor) if is_batch_tensor(tensor) else ())
        split = next((each for each in owner_splits if each != "unknown"), "unknown")
        if split in ("validation", "test"):  # whereas a part of `x_train` may have been split off
            return SiteName(split)
        return SiteName(self.name_result(key.stack))

    def _find_loop_split(self, stack: CallStack) -> NamedSplit:
        """Return the split that a variable `split` or `phase`, or the variable of a loop, holds as text."""
        if stack not in self._loop_variables and len(self._loop_variables) < _MAX_NAMED_SITES:
            self._loop_variables[stack] = list_loop_variables(stack)
        loop_variables = self._loop_variables.get(stack, frozenset())
        for frame in list_user_frames():
            code = frame.f_code
            own_names = (*code.co_varnames, *code.co_cellvars)
            used_names = own_names if code.co_flags & CO_OPTIMIZED else own_names + code.co_names
            for name in _SPLIT_VARIABLES.intersection(own_names) | loop_variables.intersection(used_names):
                value = read_frame_variable(frame, name)
                if type(value) is str and _SPLIT_TEXT.fullmatch(value):
                    return classify_split([value])
        return "unknown"
