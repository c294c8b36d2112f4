"""`input_unnormalized` and `preprocessing_mismatch`: their bugs, and correct programs that resemble them."""

import pytest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wincore_nb as wc
from tests.diagnostics.probes.data.programs import (
    CODES,
    assert_cause_is_reported,
    create_cnn,
    create_images,
    evaluate_model,
    train_classifier,
)
from tests.diagnostics.probes.silent_bug_programs import create_samples, slice_batches, watch_issues


def feed_raw_pixels(is_buggy, device):
    images, labels = create_images()
    train_classifier(slice_batches(images if is_buggy else images / 255, labels), create_cnn(), device=device)


def scale_pixels_twice(is_buggy, device):
    images, labels = create_images()
    images = (images / 255 / (255 if is_buggy else 1) - 0.45) / 0.22
    train_classifier(slice_batches(images, labels), create_cnn(), device=device)


def feed_one_large_feature(is_buggy, device):
    inputs, labels = create_samples(64)
    inputs[:, 0] *= 500 if is_buggy else 5
    train_classifier(slice_batches(inputs, labels), device=device)


def normalize_only_training_images(is_buggy, device):
    (images, labels), (held_out, _) = create_images(), create_images(seed=1)
    model = train_classifier(slice_batches(images / 127.5 - 1, labels), create_cnn(), device=device)
    evaluate_model(model, slice_batches(held_out / 255 if is_buggy else held_out / 127.5 - 1, labels), device)


def standardize_only_training_table(is_buggy, device):
    (inputs, labels), (x_val, y_val) = create_samples(), create_samples(seed=1)
    model = train_classifier(slice_batches(inputs, labels), device=device)
    evaluate_model(model, [(4 * x_val + 2 if is_buggy else x_val, y_val)], device)


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [
        (feed_raw_pixels, "input_unnormalized", "byte_range"),
        (scale_pixels_twice, "input_unnormalized", "scaled_twice"),
        (feed_one_large_feature, "input_unnormalized", "large"),
        (normalize_only_training_images, "preprocessing_mismatch", None),
        (standardize_only_training_table, "preprocessing_mismatch", None),
    ],
)
def test_bug_is_reported(program, code, cause, device):
    assert_cause_is_reported(program, code, cause, device)


def scale_pixels_inside_model():
    class ScalingModel(nn.Sequential):
        def forward(self, images):
            return super().forward(images / 255)

    train_classifier(slice_batches(*create_images()), ScalingModel(*create_cnn()))
    train_classifier(slice_batches(*create_images()), nn.Sequential(nn.BatchNorm2d(3), *create_cnn()))


def evaluate_on_outliers():
    x_test, y_test = create_samples(seed=1)
    x_test[:32] *= 15
    evaluate_model(train_classifier(slice_batches(*create_samples())), [(x_test, y_test)])


def evaluate_robustness_to_scale():
    inputs, labels = create_samples(seed=1)
    val_loader, test_loader = (DataLoader(TensorDataset(scale * inputs, labels), 32) for scale in (1, 5))
    model = train_classifier(slice_batches(*create_samples()))
    evaluate_model(model, val_loader)
    evaluate_model(model, test_loader)


@pytest.mark.parametrize(
    "program",
    [
        evaluate_on_outliers,
        evaluate_robustness_to_scale,
        scale_pixels_inside_model,
    ],
)
def test_correct_pattern_is_not_reported(program):
    assert watch_issues(program, CODES) == []


@pytest.mark.parametrize(("layer", "severity"), [(nn.BatchNorm2d(4), "info"), (nn.ReLU(), "warning")])
def test_raw_pixels_are_no_warning_if_normalization_cancels_their_scale(layer, severity):
    images, labels = create_images()
    model = nn.Sequential(nn.Conv2d(images.size(1), 4, 3), layer, nn.Flatten(), nn.LazyLinear(10))
    model(images[:2])
    with wc.watch(quiet=True) as run:
        train_classifier(slice_batches(images, labels), model)
    assert [issue.severity for issue in run.issues if issue.code == "input_unnormalized"] == [severity]
