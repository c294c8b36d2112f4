"""Checks `train_in_eval_mode`: an optimizer updates a model whose dropout or batch norm is switched off."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from inspect import unwrap
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from wincore_nb._torch.code_monitor import add_return_listener
from wincore_nb._torch.patches import Patches
from wincore_nb._utils.serial_numbers import get_serial_number
from wincore_nb._utils.user_code import SourceLine, find_user_line, is_user_file
from wincore_nb.diagnostics.probes.modes.mode_layers import (
    FunctionalDropoutListener,
    compute_optimized_fraction,
    count_mode_layers,
    get_optimized_ids,
)
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.mode_lines import find_earlier_eval_line

_CODE = "train_in_eval_mode"
_TRAIN_CODE = unwrap(nn.Module.train).__code__
_EVAL_CODE = unwrap(nn.Module.eval).__code__
# `Module.train` recurses into every layer, and some loops call it at each step. After this many calls, only
# `Module.eval` is observed.
_MAX_TRAIN_CALLS = 20_000
_CHECKED_STEP_COUNT = 2  # after a switch, which may come between a step's forward and backward passes
_MIN_OPTIMIZED_FRACTION = 0.5  # below this, eval mode is how a frozen backbone is normally run
_MAX_CHECKED_STATES = 64


@dataclass
class _EvalSwitch:
    """The call that put a module in eval mode.

    Attributes:
        source: The user's line.
        is_from_pretrained: Whether `from_pretrained` made the call.
        has_evaluated: Whether a forward pass without gradients has run since.
    """

    source: SourceLine | None
    is_from_pretrained: bool
    has_evaluated: bool = False


class TrainingModeProbe(Probe):
    """Checks the mode of the optimized models in inspected steps, and after each switch to eval mode."""

    name = "training mode"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._switches: weakref.WeakKeyDictionary[nn.Module, _EvalSwitch] = weakref.WeakKeyDictionary()
        self._patches, self._train_patches = Patches(), Patches()
        self._record_switch_safely = context.boundary(self.name, self._record_switch)
        self._dropout = FunctionalDropoutListener(self)
        self._train_call_count = 0
        self._remaining_steps = _CHECKED_STEP_COUNT
        self._training_mode_ids: set[int] = set()  # of the models that ran in training mode in this step
        self._once_training_ids: set[int] = set()
        self._checked_states: set[tuple[object, ...]] = set()
        self._reported_ids: set[int] = set()

    def on_resume(self) -> None:
        add_return_listener([_EVAL_CODE], self._record_switch_safely, self._patches)
        add_return_listener([_TRAIN_CODE], self._filter_train_call, self._train_patches)
        self._dropout.start()
        self._remaining_steps = _CHECKED_STEP_COUNT

    def on_suspend(self) -> None:
        self._patches.undo()
        self._train_patches.undo()
        self._dropout.stop()

    def on_before_forward(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled():
            if not module.training and (switch := self._switches.get(module)):
                switch.has_evaluated = True
                self._remaining_steps = _CHECKED_STEP_COUNT
        elif module.training:
            self._training_mode_ids.add(get_serial_number(module))

    def on_validation_end(self, validation: Any) -> None:
        self._remaining_steps = _CHECKED_STEP_COUNT

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if self._remaining_steps or self.context.inspection.is_step_inspected:
            self._remaining_steps = max(0, self._remaining_steps - 1)
            self._dropout.stop()
            self._check_models(optimizer, info)
            self._once_training_ids |= self._training_mode_ids
        self._training_mode_ids.clear()

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return 0 if self._remaining_steps else None

    def _filter_train_call(self, frame: FrameType, module: nn.Module) -> None:
        self._train_call_count += 1
        if self._train_call_count > _MAX_TRAIN_CALLS:
            self._train_patches.undo()
        if not module.training and frame.f_back and frame.f_back.f_code not in (_TRAIN_CODE, _EVAL_CODE):
            self._record_switch_safely(frame, module)

    def _record_switch(self, frame: FrameType, module: object) -> None:
        caller, is_from_pretrained = frame.f_back, False
        while caller and not is_user_file(caller.f_code.co_filename):
            if caller.f_code is _TRAIN_CODE:  # a parent's switch, through an override of `train`
                return
            is_from_pretrained |= caller.f_code.co_name == "from_pretrained"
            caller = caller.f_back
        module = frame.f_locals["self"]  # an override of `train` may return None
        if isinstance(module, nn.Module) and module._modules:  # one layer in eval mode is deliberate
            self._switches[module] = _EvalSwitch(find_user_line(caller), is_from_pretrained)
            self._remaining_steps = _CHECKED_STEP_COUNT

    def _check_models(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        tracker = self.context.optimizers
        models = dict.fromkeys((*tracker.list_trained_modules(), *self._switches))
        if not info.step_count:
            models |= dict.fromkeys(tracker.list_models())
            layers = [layer for model in models for layer in model.modules()]
            models |= dict.fromkeys(filter(is_pretrained, layers))
            optimized_ids = get_optimized_ids(optimizer)
            if not any(compute_optimized_fraction(model, optimized_ids) for model in models):
                self.context.checks.report_skip(_CODE, "The module that the optimizer trains was not found.")
                return
            self.context.checks.report_pass(_CODE, "No trained model had its dropout or batch norm disabled.")
        for model in models:
            if (
                model.training
                or get_serial_number(model) in self._training_mode_ids
                or get_serial_number(model) in self._reported_ids
            ):
                continue
            switch = self._switches.get(model)
            state = get_serial_number(model), info.order, switch and (switch.source, switch.has_evaluated)
            if state not in self._checked_states and len(self._checked_states) < _MAX_CHECKED_STATES:
                self._checked_states.add(state)
                parents = [other for other in models if other is not model and model in other.modules()]
                self._check_model(model, parents, optimizer, info.step_count)

    def _check_model(
        self, model: nn.Module, parents: list[nn.Module], optimizer: Optimizer, step: int
    ) -> None:
        """Report `model`, which is in eval mode, unless that is harmless or looks deliberate."""
        switch = self._switches.get(model)
        is_from_pretrained = switch.is_from_pretrained if switch else is_pretrained(model)
        parameter_count = len(list(model.parameters()))
        for parent in parents:
            if len(list(parent.parameters())) == parameter_count:  # a wrapper, such as DDP
                if not parent.training and (parent in self._switches or not (switch or is_from_pretrained)):
                    return
            elif not (is_from_pretrained and parent.training):
                return
        if not switch and not is_from_pretrained and self._wraps_switched_model(model, parameter_count):
            return
        optimized_fraction = compute_optimized_fraction(model, get_optimized_ids(optimizer))
        has_trained = get_serial_number(model) in self._once_training_ids
        if not optimized_fraction or (optimized_fraction < _MIN_OPTIMIZED_FRACTION and not has_trained):
            return
        layers = count_mode_layers(model, False, self._dropout.callers)
        if not any(layers) or any(count_mode_layers(model, True, self._dropout.callers)):
            return
        self._reported_ids.update(map(get_serial_number, (model, *parents, *model.children())))
        line = switch.source if switch else find_earlier_eval_line(capture_stack(), model, is_from_pretrained)
        self.context.checks.report_finding(
            _CODE,
            step,
            line,
            key=str(len(self._reported_ids)),
            model=self.context.optimizers.get_model_label(model),
            origin="from_pretrained" if is_from_pretrained else "eval" if switch else "unknown",
            follows_evaluation=bool(switch and switch.has_evaluated),
            **layers._asdict(),
        )

    def _wraps_switched_model(self, model: nn.Module, parameter_count: int) -> bool:
        """Return whether `model` only wraps a module whose switch is known, which is reported instead."""
        return any(
            child in self._switches and len(list(child.parameters())) == parameter_count
            for child in model.children()
        )


def is_pretrained(module: nn.Module) -> bool:
    """Return whether a Hugging Face `from_pretrained` call, which ends with `eval()`, created `module`."""
    return hasattr(type(module), "from_pretrained") and bool(vars(module).get("name_or_path"))
