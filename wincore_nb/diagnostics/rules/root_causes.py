"""Which issue leads when one bug fails checks of several kinds."""

_NO_PROGRESS = ("not_learning", "loss_plateau")
_SMALL_UPDATES = (*_NO_PROGRESS, "learning_rate_too_low", "grad_norm_vanishing")
INSTABILITY_CODES = ("loss_spike", "loss_diverging", "grad_norm_explosion")
_LARGE_UPDATES = (
    *INSTABILITY_CODES,
    *_NO_PROGRESS,
    "learning_rate_too_high",
    "dead_units",
    "grad_norm_vanishing",
)
NONFINITE_CODES = ("loss_nan_or_inf", "grad_nan_or_inf")
_LOST_STEPS = (*_SMALL_UPDATES, "optimizer_step_missing", "dead_units", "metric_nan_or_inf")

# The codes that each cause explains. Of several causes of one symptom, the first that is present is chosen.
SYMPTOMS_BY_CAUSE: dict[str, tuple[str, ...]] = {
    "gradients_cleared_before_step": (*_SMALL_UPDATES, "parameters_not_updated", "optimizer_step_missing"),
    "optimizer_step_missing": (
        *_SMALL_UPDATES,
        "parameters_not_updated",
        "zero_grad_missing",
        "grad_norm_explosion",
    ),
    "labels_degenerate": (*_SMALL_UPDATES, *NONFINITE_CODES, "batches_not_shuffled", "dead_units"),
    "gradient_ascent": (*_LARGE_UPDATES, *NONFINITE_CODES),
    "gradients_not_unscaled": (*_LARGE_UPDATES, *NONFINITE_CODES, "learning_rate_too_low"),
    "zero_grad_missing": _LARGE_UPDATES,  # and so a NaN only if it ends a divergence
    "loss_input_mismatch": (*_LARGE_UPDATES, *_SMALL_UPDATES, *NONFINITE_CODES),
    "loss_broadcast": (*_NO_PROGRESS, "dead_units"),
    "input_unnormalized": (*_LARGE_UPDATES, *_SMALL_UPDATES, "loss_scale_collapse", "train_eval_gap"),
    "batches_not_shuffled": (*_LARGE_UPDATES, "train_eval_gap"),
    "scheduler_misconfigured": (
        *_SMALL_UPDATES,
        *INSTABILITY_CODES,
        "learning_rate_too_high",
        "update_underflow",
    ),
    "gradient_clipping_misplaced": (*_SMALL_UPDATES, *INSTABILITY_CODES),
    "update_underflow": (*_SMALL_UPDATES, *_LARGE_UPDATES, *NONFINITE_CODES, "parameter_nan"),
    "parameters_not_updated": _SMALL_UPDATES,
    "optimizer_state_reset": ("loss_spike", "loss_plateau"),
    "activation_missing": _NO_PROGRESS,
    "preprocessing_mismatch": ("train_eval_gap", "overfitting"),
    "train_in_eval_mode": (*INSTABILITY_CODES, "train_eval_gap"),
    "eval_in_train_mode": ("train_eval_gap",),
    "learning_rate_too_high": (*_LARGE_UPDATES, *NONFINITE_CODES),
    "loss_nan_or_inf": _LOST_STEPS,
    "grad_nan_or_inf": _LOST_STEPS,
    "loss_scale_collapse": _LOST_STEPS,
    "input_nan": ("metric_nan_or_inf",),
    "module_output_nan": ("metric_nan_or_inf",),
    "loss_diverging": ("dead_units",),
    "grad_norm_explosion": ("dead_units", "not_learning"),
    "dead_units": _SMALL_UPDATES,
    "learning_rate_too_low": (*_NO_PROGRESS, "grad_norm_vanishing"),
    "not_learning": ("loss_plateau",),
    "loss_graph_retained": ("memory_leak",),
    "eval_with_grad": ("memory_leak", "out_of_memory"),
    "debug_mode_enabled": ("gpu_launch_stall",),
}
