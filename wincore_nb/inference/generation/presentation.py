"""Builds the text, tables and chart of a `GenerationComparison` and of a `GenerationPlan`."""

from __future__ import annotations

from wincore_nb.benchmarking.selection import MIN_SPEEDUP
from wincore_nb.inference.generation.backends import BASELINE, CONTINUOUS, FIXED_BATCHES
from wincore_nb.inference.generation.plan_result import GenerationPlan, LengthCapacity
from wincore_nb.inference.generation.results import GenerationComparison, compute_speedup
from wincore_nb.inference.generation.trial_runner import GenerationTrial
from wincore_nb.results.formatting import (
    format_count,
    format_duration,
    format_number,
    format_precise_duration,
    format_size,
)
from wincore_nb.results.result import (
    Bar,
    BarChart,
    Cell,
    Message,
    ResultView,
    Table,
    create_cell,
    register_view,
)

_TRIAL_HEADER = (
    "Backend",
    "Tokens/s",
    "First token",
    "Between tokens",
    "p99",
    "KV cache",
    "Ready in",
    "Greedy output",
)
_PLAN_HEADER = "Length", "Sequences", "KV cache per sequence", "Other memory per sequence", "Peak"


@register_view(GenerationComparison)
def build_comparison_view(result: GenerationComparison) -> ResultView:
    """Build the view of `result`, with one table per workload and one of the backends that did not run."""
    winner = result.winner
    timed = [trial for trial in result.trials if trial.timing]
    timed.sort(key=lambda trial: -(trial.tokens_per_s or 0.0))
    batched = [trial for trial in timed if not trial.queued]
    queued = [trial for trial in timed if trial.queued]
    prompt_lengths = [len(prompt) for prompt in result.batch.prompts]
    batch_title = (
        f"{format_count(len(prompt_lengths), 'prompt')} of {_format_token_range(prompt_lengths)} "
        f"and {result.batch.lengths[0]:,} new, {result.sampling}"
    )
    queue_title = (
        f"A queue of {format_count(len(result.queue.lengths), 'request')} for "
        f"{_format_token_range(result.queue.lengths)}, {result.queue.slots:,} at a time"
    )
    bars = [_build_bar(trial, trial is winner) for trial in batched]
    return ResultView(
        f"Generation: {result.title}",
        [
            (winner.backend, "wins"),
            (format_number(winner.tokens_per_s), "tokens/s"),
            (format_precise_duration(winner.first_token_s), "to the first token"),
            (format_precise_duration(winner.between_tokens_s), "between tokens"),
        ],
        _build_comparison_messages(result, batched, queued),
        [
            Table(
                _TRIAL_HEADER, [_build_trial_row(trial, trial is winner) for trial in batched], batch_title
            ),
            Table(_TRIAL_HEADER, [_build_trial_row(trial, False) for trial in queued], queue_title),
            _build_failure_table(result.trials),
        ],
        [f"{trial.backend}: {trial.note}." for trial in timed if trial.note],
        bar_charts=[BarChart("Tokens per second", bars)] if len(bars) > 1 else [],
    )


def _build_bar(trial: GenerationTrial, is_winner: bool) -> Bar:
    label = trial.backend + ("" if trial.right else " (inexact)")
    rate = trial.tokens_per_s or 0.0
    return Bar(label, rate, format_number(rate), is_winner)


def _build_comparison_messages(
    result: GenerationComparison, batched: list[GenerationTrial], queued: list[GenerationTrial]
) -> list[Message]:
    """Build the messages. `batched` and `queued` are the timed trials of each workload, fastest first."""
    winner, baseline, fastest = result.winner, result.trials[0], batched[0]
    messages = []
    if result.interrupted:
        messages.append(Message("warning", "Interrupted, so not every backend was compared."))
    if result.contention_warning:
        messages.append(Message("warning", result.contention_warning))
    if winner is baseline:
        text = f"No correct backend is significantly faster than {baseline.backend}, the unmodified model."
    else:
        text = f"{winner.backend} is {result.speedup:.2f} times as fast as the unmodified model."
    messages.append(Message("good", f"{text} Call this result to generate with the winner."))
    if fastest.token_match and not fastest.right and compute_speedup(fastest, winner) >= MIN_SPEEDUP:
        text = (
            f"{fastest.backend} is faster, but selected a token whose logit is "
            f"{format_number(fastest.token_match.max_logit_gap)} below the maximum. Raise tolerance above "
            "that value to accept it."
        )
        messages.append(Message("warning", text))
    for trial in batched:
        if trial.acceptance_rate is not None:
            text = (
                f"The model accepted {trial.acceptance_rate:.0%} of the draft's tokens, and ran "
                f"{compute_speedup(trial, baseline):.2f} times as fast as the baseline."
            )
            messages.append(Message("info", text))
    if len(queued) == 2:
        speedup = compute_speedup(result[CONTINUOUS], result[FIXED_BATCHES])
        text = f"On a queue, continuous batching is {speedup:.2f} times as fast as fixed batches."
        messages.append(Message("info", text))
    return messages


def _build_trial_row(trial: GenerationTrial, is_winner: bool) -> list[str | Cell]:
    return [
        Cell(trial.backend, level="good" if is_winner else None),
        format_number(trial.tokens_per_s),
        format_precise_duration(trial.first_token_s),
        format_precise_duration(trial.between_tokens_s),
        format_precise_duration(trial.between_tokens_p99_s),
        create_cell(_format_cache_size(trial.cache_bytes), "the model returns no transformers Cache object"),
        format_duration(trial.prepare_s),
        _build_match_cell(trial),
    ]


def _build_match_cell(trial: GenerationTrial) -> Cell:
    """Build the cell that compares the greedy output of `trial` with the baseline's."""
    match = trial.token_match
    if trial.backend in (BASELINE, FIXED_BATCHES):
        return Cell("the baseline")
    if match is None:
        return create_cell(None, "fixed batches did not run, so there is no baseline output")
    if match.token_index is None:
        return Cell("identical")
    location = f"differs from token {match.token_index}"
    location += f" of prompt {match.prompt_index}" if len(trial.tokens) > 1 else ""
    amount = "by rounding" if match.is_within_rounding else f"by {format_number(match.max_logit_gap)} logits"
    return Cell(f"{location}, {amount}", level=None if trial.right else "warning")


def _build_failure_table(trials: list[GenerationTrial]) -> Table:
    backends_by_reason: dict[str, list[str]] = {}
    for trial in trials:
        if trial.fault:
            backends_by_reason.setdefault(trial.fault, []).append(trial.backend)
    rows = [[", ".join(backends), reason] for reason, backends in backends_by_reason.items()]
    return Table(["Backend", "Reason"], rows, "Did not run")


def _format_token_range(counts: list[int]) -> str:
    """Return text such as "8 to 64 tokens"."""
    return (f"{min(counts):,} to " if min(counts) < max(counts) else "") + format_count(max(counts), "token")


def _format_cache_size(size_bytes: int | None) -> str | None:
    """Format a size with one decimal below 100 MiB, where `format_size` would round 1.4 MiB to 1 MiB."""
    if size_bytes is not None and 2**20 <= size_bytes < 100 * 2**20:
        return f"{size_bytes / 2**20:.1f} MiB"
    return None if size_bytes is None else format_size(size_bytes)


@register_view(GenerationPlan)
def build_plan_view(plan: GenerationPlan) -> ResultView:
    """Build the view of `plan`, with one row per sequence length."""
    figures = [
        (f"{plan.sequences:,}", f"sequence{'s' * (plan.sequences != 1)} of {plan.length:,} tokens"),
        (format_size(plan.memory_bytes), plan.memory_source),
        (format_size(plan.weight_bytes), "of weights"),
    ]
    new_tokens = max(capacity.new_tokens for capacity in plan.capacities)
    notes = [
        f"{plan.architecture}.",
        f"Length includes the prompt and up to {new_tokens:,} new tokens. Other memory is mostly for the "
        "prefill. The sequence count allows for memory fragmentation.",
    ]
    table = Table(_PLAN_HEADER, [_build_plan_row(plan, capacity) for capacity in plan.capacities])
    return ResultView(f"Plan for {plan.model}", figures, _build_plan_messages(plan), [table], notes)


def _build_plan_row(plan: GenerationPlan, capacity: LengthCapacity) -> list[str | Cell]:
    sequence_bytes = (capacity.peak_bytes - plan.weight_bytes) // max(1, capacity.sequences)
    meets_request = capacity is plan.capacity and capacity.sequences >= (plan.requested_sequences or 1)
    peak = format_size(capacity.peak_bytes)
    if not capacity.sequences:
        peak += f" for one{_format_fragmentation_suffix(plan, capacity.peak_bytes)}"
    return [
        Cell(f"{capacity.length:,}", level="good" if meets_request else None),
        f"{capacity.sequences:,}" if capacity.sequences else Cell("none", level="warning"),
        format_size(capacity.cache_bytes),
        format_size(max(0, sequence_bytes - capacity.cache_bytes)),
        peak,
    ]


def _format_fragmentation_suffix(plan: GenerationPlan, peak_bytes: int) -> str:
    """Explain why a batch does not fit although `peak_bytes` is below the available memory."""
    return ", excluding fragmentation" if peak_bytes < plan.memory_bytes else ""


def _build_plan_messages(plan: GenerationPlan) -> list[Message]:
    if plan.weight_bytes > plan.memory_bytes:
        text = "The weights alone do not fit. Quantize them, or use a GPU with more memory."
        return [Message("critical", text)]
    sequences = plan.requested_sequences or plan.sequences or 1
    batch = f"{format_count(sequences, 'sequence')} of {plan.length:,} tokens"
    peak_bytes = plan.peak_bytes(sequences)
    if plan.sequences < sequences:
        peak = format_size(peak_bytes) + _format_fragmentation_suffix(plan, peak_bytes)
        messages = [Message("warning", f"Not enough memory for {batch}, which would peak at {peak}.")]
    else:
        messages = [Message("good", f"Enough memory for {batch}, with a peak of {format_size(peak_bytes)}.")]
    if plan.sequences_if_padded < plan.sequences:
        text = (
            "If the prompts differ in length, attention masks reduce the maximum batch size to "
            f"{plan.sequences_if_padded:,}."
        )
        messages.append(Message("info", text))
    if plan.capacity.memory_model.attention_kernel == "math":
        text = (
            "No fused attention kernel supports this dtype and head layout, so the full attention score "
            "matrix is allocated."
        )
        messages.append(Message("info", text))
    return messages
