"""Recipes that only a GPU exercises: fp16 with loss scaling, compiled blocks and the allocator's settings."""

from contextlib import contextmanager

import pytest
import torch

import wincore_nb as wc
from tests.tune.memory import programs
from tests.tune.memory.programs import build_program, compute_error, train_one_epoch
from wincore_nb.memory.fragmentation import is_fragmentation_reduced, preserve_allocator_settings
from wincore_nb.precision import plan_precision
from wincore_nb.tune import candidates

pytestmark = pytest.mark.gpu
MIB = 2**20
LANGUAGE = programs.LANGUAGE.replace("600", "30_000")


@contextmanager
def limit_free_memory(free_gib):
    wc.memory.free()
    with (
        preserve_allocator_settings(),
        wc.memory.limit_vram(gib=torch.cuda.memory_reserved() / 2**30 + free_gib),
    ):
        yield


@pytest.mark.parametrize("kind", ["micro_batches", "checkpointing"])
def test_fp16_recipe_fits_and_trains_like_unmodified_loop(kind, monkeypatch):
    monkeypatch.setattr(candidates, "plan_precision", lambda _, device: plan_precision("fp16", device))
    options = {"device": "cuda", "scale": 1024}
    with limit_free_memory(0.9):
        train_fn = build_program(programs.RESIDUAL, **options)[1]
        report = wc.tune_training(train_fn, 5, only=["amp", "fused", kind], progress=False)
        assert '"fp16"' in report.code and "scale_losses(opt)" in report.code, report
        tuned = train_one_epoch(programs.RESIDUAL, programs.LOOP, report.sections, **options)
    assert report.best.predicted_bytes == pytest.approx(report.best.peak_bytes, rel=0.1), report
    assert compute_error(tuned, train_one_epoch(programs.RESIDUAL, programs.LOOP, **options)) < 0.05, report


def test_fp16_recipe_with_chunked_loss_trains_like_unmodified_loop(monkeypatch):
    monkeypatch.setattr(candidates, "plan_precision", lambda _, device: plan_precision("fp16", device))
    options = {"device": "cuda", "scale": 16}
    with limit_free_memory(0.7):
        report = wc.tune_training(build_program(LANGUAGE, **options)[1], 5, skip=["compile"], progress=False)
        assert '"fp16"' in report.code and "chunk_cross_entropy(net" in report.code, report
        tuned = train_one_epoch(LANGUAGE, programs.LOOP, report.sections, **options)
    assert compute_error(tuned, train_one_epoch(LANGUAGE, programs.LOOP, **options)) < 0.05, report


@pytest.mark.parametrize("kind", ["micro_batches", "checkpointing"])
def test_recipe_with_compiled_blocks_fits_and_trains_like_unmodified_loop(kind):
    options = {"device": "cuda", "scale": 1024}
    # Dynamo would look for the globals of the blocks in the module that `__name__` names.
    setup = f"{programs.RESIDUAL}del __name__\n"
    with limit_free_memory(0.9):
        train_fn = build_program(setup, **options)[1]
        report = wc.tune_training(train_fn, 90, only=["amp", "compile", kind], progress=False)
        trial = next(each for each in report.trials if "compiled blocks" in each.label.lower())
        assert trial.outcome in ("kept", "slower"), report
        variables, train_fn = programs.build_sgd_program(setup, **options)
        exec(trial.code, variables)
        tuned = programs.measure_update(variables, train_fn)
    assert trial.peak_bytes < 1.1 * trial.predicted_bytes, report
    assert compute_error(tuned, train_one_epoch(programs.RESIDUAL, programs.LOOP, **options)) < 0.05, report


def test_reduced_fragmentation_frees_cache_around_small_tensor():
    def allocate_tensors():
        torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")  # its cached block is split for the next one
        return [torch.empty(size * MIB, dtype=torch.uint8, device="cuda") for size in (24, 700)]

    with limit_free_memory(1.0):
        with pytest.raises(torch.OutOfMemoryError):
            allocate_tensors()
        wc.memory.free()
        wc.memory.reduce_fragmentation()
        assert is_fragmentation_reduced() and len(allocate_tensors()) == 2
    assert not is_fragmentation_reduced()
