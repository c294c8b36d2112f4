from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from wincore_nb.multigpu import compare_pipelines, pipeline_schedule
from wincore_nb.multigpu.pipeline.costs import PartCost
from wincore_nb.multigpu.pipeline.partitioning import partition_layers

fast_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
NAMES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
TIMES = st.floats(0.01, 100)


@st.composite
def draw_schedule(draw):
    name, stages, microbatches = (
        draw(st.sampled_from(NAMES)),
        draw(st.integers(1, 6)),
        draw(st.integers(1, 14)),
    )
    chunks = draw(st.integers(1, 3)) if name in NAMES[2:] else 1
    if name in NAMES[2:]:
        microbatches -= microbatches % max(1, microbatches // stages)
    costs = st.lists(TIMES, min_size=stages * chunks, max_size=stages * chunks)
    options = {"forward": draw(costs), "backward": draw(costs), "transfer": draw(st.just(0) | TIMES)}
    options["checkpointing"] = draw(st.booleans())
    return pipeline_schedule(name, stages, microbatches, chunks=chunks, **options), options


@fast_settings
@given(draw_schedule())
def test_every_pass_runs_once_at_earliest_start_time(drawn):
    schedule, options = drawn
    stages, parts = len(schedule.actions), len(options["forward"])
    actions_by_key = {
        (a.kind, a.chunk * stages + a.stage, a.microbatch): a for lane in schedule.actions for a in lane
    }
    passes = parts * schedule.plan.microbatches * (3 if schedule.name == "zero-bubble" else 2)
    assert len(actions_by_key) == sum(map(len, schedule.actions)) == passes
    for lane in schedule.actions:
        for previous_end, action in zip([0, *(a.end for a in lane)], lane, strict=False):
            part = action.chunk * stages + action.stage
            dependencies = {
                "forward": [("forward", part - 1)],
                "backward": [("forward", part), ("backward", part + 1)],
                "weight": [("backward", part)],
            }[action.kind]
            before = [
                actions_by_key[kind, p, action.microbatch] for kind, p in dependencies if 0 <= p < parts
            ]
            ready = [a.end + options["transfer"] * (a.stage != action.stage) for a in before]
            assert action.start == max([previous_end, *ready])
    work = sum(options["forward"]) * (1 + options["checkpointing"]) + sum(options["backward"])
    if schedule.is_lower_bound:
        work += sum(part.forward for part in schedule.plan.parts[1:] if part.weight)
    busy = (1 - schedule.bubble_fraction) * stages * schedule.step_time
    assert busy == approx(work * schedule.plan.microbatches)


@fast_settings
@given(st.integers(1, 9), st.integers(1, 20), TIMES, TIMES)
def test_gpipe_and_1f1b_match_closed_forms(p, m, forward, backward):
    for name, peaks in (("gpipe", [m] * p), ("1f1b", [min(m, p - stage) for stage in range(p)])):
        schedule = pipeline_schedule(name, p, m, forward=forward, backward=backward)
        assert schedule.bubble_fraction == approx((p - 1) / (m + p - 1))
        assert schedule.step_time == approx((m + p - 1) * (forward + backward))
        assert schedule.peak_activations == peaks
        assert schedule.with_checkpointing().step_time == approx((m + p - 1) * (2 * forward + backward))


@fast_settings
@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 4), TIMES)
def test_chunked_schedules_match_closed_forms(p, rounds, v, forward):
    m = p * rounds
    interleaved, zero = (pipeline_schedule(name, p, m, chunks=v, forward=forward) for name in NAMES[2:])
    assert interleaved.bubble_fraction == approx((p - 1) / (v * m + p - 1))
    assert interleaved.peak_activations[0] == approx(min(m, p + (p - 1) / v))
    assert zero.bubble_fraction == approx((p - 1) / (3 * v * m + p - 1))
    assert max(zero.peak_activations) == p


@fast_settings
@given(st.lists(TIMES, min_size=2, max_size=6), st.integers(1, 12))
def test_gpipe_step_time_depends_on_slowest_stage(forward, m):
    step = pipeline_schedule("gpipe", microbatches=m, forward=forward).step_time
    assert step == approx(3 * (sum(forward) + (m - 1) * max(forward)))


@fast_settings
@given(st.lists(TIMES, min_size=4, max_size=9), st.integers(1, 4))
def test_partition_minimizes_slowest_part(times, count):
    parts = partition_layers([PartCost(time, 0, 0, layers=(str(i),)) for i, time in enumerate(times)], count)
    cuts = combinations(range(1, len(times)), count - 1)
    best = min(max(sum(times[a:b]) for a, b in pairwise([0, *cut, len(times)])) for cut in cuts)
    assert len(parts) == count and max(part.total for part in parts) == approx(best)
    assert [int(name) for part in parts for name in part.layers] == list(range(len(times)))


def test_checkpointing_keeps_inputs_and_one_microbatch():
    schedule = pipeline_schedule("1f1b", 4, 8, activation_bytes=[100, 100, 300, 100], input_bytes=10)
    assert schedule.peak_bytes == [440, 330, 620, 110]
    assert schedule.with_checkpointing().peak_bytes == [140, 130, 320, 110]
    assert "from 620 B to 320 B, for a step 33% longer" in str(schedule)
    assert pipeline_schedule().peak_bytes is None


def test_comparison_uses_same_costs_for_all_schedules():
    comparison = compare_pipelines(2, 4, forward=[1, 2, 3, 4])
    assert [part.forward for part in comparison["1F1B"].plan.parts] == [3, 7]
    assert [part.forward for part in comparison["zero_bubble"].plan.parts] == [1, 2, 3, 4]
    assert list(comparison.to_frame()["schedule"]) == NAMES and comparison.best.name == "zero-bubble"


def test_schedules_that_torch_rejects_are_reported():
    comparison = compare_pipelines(4, 9)
    assert list(comparison.schedules) == NAMES[:2] and "Use 8 or 12 microbatches" in str(comparison)
    assert "rejects fewer microbatches than stages" in str(pipeline_schedule("1f1b", 4, 2))


def test_text_chart_shows_passes_and_imbalance():
    lines = str(pipeline_schedule("1f1b", 2, 2)).splitlines()
    assert "Stage 0  F0--F1--........B0------....B1------" in lines
    assert "Stage 1  ....F0--B0------F1--B1------........" in lines
    assert "warning: Stage 2 has 1.6 times" in str(pipeline_schedule(forward=[1, 1, 2, 1]))


def test_large_chart_is_downsampled():
    schedule = pipeline_schedule("zero-bubble", 40, 80)
    (chart,) = schedule.build_view().gantt_charts
    assert sum(len(blocks) for _, blocks in chart.downsample_lanes()) <= 8192 < chart.count_blocks()
    assert max(map(len, str(chart).splitlines())) <= 110 and "32 of the 40 stages" in str(schedule)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "2f2b"}, "Choose gpipe"),
        ({"schedule": 4}, "no schedule 4"),
        ({"stages": 0}, "stages must be an int"),
        ({"microbatches": 2.5}, "not 2.5"),
        ({"stages": 10**9, "microbatches": 10**9}, "limit is 262,144"),
        ({"chunks": 2}, "Use interleaved"),
        ({"schedule": "interleaved", "microbatches": 9}, "Use 8 or 12"),
        ({"stages": 4, "forward": [1, 2]}, "forward has 2 values"),
        ({"forward": []}, "forward has 0 values"),
        ({"forward": 0}, "more than 0"),
        ({"forward": "1"}, "takes numbers"),
        ({"backward": float("nan")}, "not nan"),
        ({"transfer": -1}, "not -1"),
        ({"weight": 3}, "part of backward"),
        ({"input_bytes": 3}, "activation_bytes too"),
        ({"schedule": "interleaved", "stages": 2, "forward": [1] * 4, "backward": [1] * 2}, "same length"),
        ({"model": []}, "both a model and an example"),
        ({"model": [], "forward": 1}, "mutually exclusive"),
        ({"costs": [1, 2]}, "from measure_stages"),
    ],
)
def test_invalid_option_raises_one_line_error(options, message):
    with pytest.raises(ValueError, match=message) as raised:
        pipeline_schedule(**options)
    assert "\n" not in str(raised.value)


def test_checkpointed_zero_bubble_is_shown_as_lower_bound_and_not_ranked():
    comparison = compare_pipelines(4, 8, checkpointing=True, forward=0.01, backward=2)
    zero_bubble = comparison["zero-bubble"]
    assert zero_bubble.step_time < comparison.best.step_time and not comparison.best.is_lower_bound
    assert "at least" in str(zero_bubble) and "at least" not in str(comparison["1f1b"])


@pytest.mark.slow
@pytest.mark.parametrize("layer_count", [1, 3])
def test_torch_recomputes_in_weight_pass_once_for_each_layer(layer_count):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
    from torch.utils.checkpoint import checkpoint

    chunk, calls = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layer_count))), []
    chunk.register_forward_pre_hook(lambda *_: calls.append(None))
    output = checkpoint(chunk, x := torch.ones(1, 2, requires_grad=True), use_reentrant=False)
    _, groups = stage_backward_input([output], [torch.ones_like(output)], [x], chunk.parameters())
    calls.clear()
    stage_backward_weight(chunk.parameters(), groups)
    schedule = pipeline_schedule("zero-bubble", 2, 2, chunks=1, checkpointing=True)
    simulated = next(action for action in schedule.actions[1] if action.kind == "weight")
    assert len(calls) == layer_count and simulated.end - simulated.start == 2  # one forward, and the weights
