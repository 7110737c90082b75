"""Class metrics against published figures, scikit-learn and NumPy in float64."""

import keras
import numpy as np
import pytest
import scipy.special
import sklearn.metrics
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesian_layers import metrics

# Kängsepp's NN_calibration: ECE and MCE with 15 bins.
PUBLISHED = {
    "resnet110_c10": (0.047503518641, 0.295798957348),
    "densenet40_c10": (0.055002704373, 0.333955179269),
    "resnet110_c100": (0.184804543945, 0.398817125148),
    "densenet40_c100": (0.211562852757, 0.454003314520),
}


def sample(seed, rows=300, classes=4):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(rows, classes))
    return (
        np.argmax(logits + 3 * rng.gumbel(size=logits.shape), -1),
        logits,
        scipy.special.softmax(logits, -1),
    )


def streamed(metric, y, p, batch=170):
    for start in range(0, len(y), batch):
        metric.update_state(y[start : start + batch], p[start : start + batch])
    return float(metric.result())


def binned_error(probability, outcome, bins=15):
    index = np.maximum(np.ceil(probability * bins), 1)
    return sum(
        np.mean(index == b) * abs(outcome[index == b].mean() - probability[index == b].mean())
        for b in np.unique(index)
    )


def every_metric(**kwargs):
    return [
        metrics.ExpectedCalibrationError(7, **kwargs),
        metrics.MaximumCalibrationError(5, **kwargs),
        metrics.AdaptiveCalibrationError(4, **kwargs),
        metrics.ClasswiseCalibrationError(4, num_bins=6, **kwargs),
        metrics.BrierScore(over_classes="sum", **kwargs),
        metrics.NegativeLogLikelihood(**kwargs),
    ]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_calibration_errors(shared_data, name):
    data = np.load(shared_data / "calibration_oracle.npz")
    label, top, confidence = (data[f"{name}_{part}"] for part in ("label", "pred", "confidence"))
    p = np.repeat((1 - confidence[:, None]) / 99, 100, axis=1)
    p[np.arange(len(p)), top] = confidence
    ece, mce = PUBLISHED[name]
    assert streamed(metrics.ExpectedCalibrationError(), label, p, 512) == pytest.approx(ece, abs=1e-5)
    assert streamed(metrics.MaximumCalibrationError(), label, p, 512) == pytest.approx(mce, abs=1e-5)


@settings(max_examples=5)
@given(st.integers(0, 1000), st.integers(2, 6))
def test_against_numpy_and_scikit_learn(seed, classes):
    y, _, p = sample(seed, classes=classes)
    confidence, correct = p.max(-1), p.argmax(-1) == y
    order = np.argsort(confidence)
    classwise = np.mean([binned_error(p[:, k], y == k) for k in range(classes)])
    brier = sklearn.metrics.brier_score_loss(y, p, scale_by_half=False)
    for metric, expected in [
        (metrics.ExpectedCalibrationError(), binned_error(confidence, correct)),
        (metrics.ClasswiseCalibrationError(classes), classwise),
        (metrics.BrierScore(over_classes="sum"), brier),
        (metrics.BrierScore(), brier / classes),
        (metrics.NegativeLogLikelihood(), sklearn.metrics.log_loss(y, p)),
    ]:
        assert streamed(metric, y, p) == pytest.approx(expected, abs=1e-5), metric.name
    adaptive = np.abs((correct - confidence)[order].reshape(5, -1).mean(1)).mean()
    # Two rows that tie across a bin's edge move the figure by 1 / rows at most.
    assert streamed(metrics.AdaptiveCalibrationError(5), y, p) == pytest.approx(adaptive, abs=1 / len(y))


def test_adaptive_bins_resolve_confidences_that_crowd_near_one():
    confidence = 1 - np.array([1e-6, 2e-6, 1e-3, 2e-3, 0.02, 0.05])
    p, y = np.stack([confidence, 1 - confidence], -1), np.array([0, 1, 0, 0, 0, 0])
    expected = np.abs(((y == 0) - confidence).reshape(3, 2).mean(1)).mean()
    assert float(metrics.AdaptiveCalibrationError(3)(y, p)) == pytest.approx(expected, abs=1e-6)


def test_confidence_one_shares_the_last_bin_and_zero_the_first():
    assert float(metrics.ExpectedCalibrationError(10)([0, 1], [[0.95, 0.05], [1.0, 0.0]])) == pytest.approx(
        0.475
    )
    assert float(metrics.ExpectedCalibrationError(10)([0], [[0.0, 0.0]])) == 1.0


def test_bins_are_closed_on_the_right():
    assert float(metrics.ExpectedCalibrationError(10)([0, 1], [[0.6, 0.4], [0.55, 0.45]])) == pytest.approx(
        0.075
    )


def test_binary_ece_is_top_label_not_positive_class():
    y, positive = [1, 1], [0.2, 0.8]
    assert float(metrics.ExpectedCalibrationError()(y, positive)) == pytest.approx(0.3)
    assert float(metrics.ClasswiseCalibrationError(2)(y, positive)) == pytest.approx(0.5)


def test_every_form_of_input_gives_the_same_figure():
    y, logits, p = sample(0)
    for plain, on_logits in zip(every_metric(), every_metric(from_logits=True), strict=True):
        expected = float(plain(y, p))
        for metric, labels, scores in [
            (plain, y[:, None], p),
            (plain, np.eye(4)[y], p),
            (on_logits, y, logits),
        ]:
            metric.reset_state()
            assert float(metric(labels, scores)) == pytest.approx(expected, abs=1e-5), metric.name


def test_one_logit_is_the_positive_class():
    y, logits, p = sample(1, classes=2)
    nll = metrics.NegativeLogLikelihood(from_logits=True)(y, logits[:, 1:] - logits[:, :1])
    assert float(nll) == pytest.approx(sklearn.metrics.log_loss(y, p), abs=1e-5)
    brier = metrics.BrierScore()(y[:, None], p[:, 1])
    assert float(brier) == pytest.approx(sklearn.metrics.brier_score_loss(y, p[:, 1]), abs=1e-6)


def test_a_rows_nll_is_summed_over_its_positions():
    y, _, p = sample(2)
    nll = metrics.NegativeLogLikelihood()(y.reshape(100, 3), p.reshape(100, 3, 4))
    assert float(nll) == pytest.approx(3 * sklearn.metrics.log_loss(y, p), abs=1e-5)


def test_a_weight_is_a_repeat_count():
    y, _, p = sample(3)
    weight = np.arange(len(y)) % 3
    for weighted, repeated in zip(every_metric(), every_metric(), strict=True):
        expected = float(repeated(y.repeat(weight), p.repeat(weight, 0)))
        assert float(weighted(y, p, weight)) == pytest.approx(expected, abs=1e-5), weighted.name


def test_cross_entropy_against_human_votes(shared_data):
    counts = np.load(shared_data / "cifar10h.npz")["counts"]
    p = np.load(shared_data / "cifar10_vgg_probs.npz")["probs"]
    expected = -scipy.special.xlogy(counts / counts.sum(1, keepdims=True), p.astype(float)).sum(1).mean()
    assert streamed(metrics.LabelCountCrossEntropy(), counts, p, 1000) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("y", "p", "message"),
    [
        ([0, 2], [[0.5, 0.5]] * 2, "from 0 to 1; got 2"),
        ([0, 1], [[2.0, -1.0]] * 2, "from_logits=True"),
        ([[3, 1]], [[0.5, 0.5]], "LabelCountCrossEntropy"),
        ([0], [[np.nan, 0.5]], "got .*nan"),
    ],
)
def test_bad_values_raise_eagerly_and_are_nan_inside_xla(y, p, message):
    with pytest.raises(ValueError, match=message):
        metrics.ExpectedCalibrationError()(y, p)
    chosen = metrics.ExpectedCalibrationError(), metrics.MaximumCalibrationError(), metrics.BrierScore()
    compiled = tf.function(
        lambda y, p: [metric(y, p) for metric in chosen], jit_compile=True, autograph=False
    )
    assert np.isnan(compiled(tf.constant(y), tf.constant(p))).all()


def test_labels_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="Expected labels of shape"):
        metrics.BrierScore()([0], [[0.5, 0.3, 0.2]] * 2)


def identity_model(**compile_arguments):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Identity()])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=every_metric(from_logits=True), **compile_arguments)
    return model


def assert_evaluates_rightly(model):
    y, logits, p = sample(4, rows=128)
    found = model.evaluate(logits, y, batch_size=32, verbose=0, return_dict=True)
    for metric in every_metric():
        assert found[metric.name] == pytest.approx(float(metric(y, p)), abs=1e-5), metric.name
    assert {"expected_calibration_error", "brier_score", "negative_log_likelihood"} < set(found)


def test_plain_keras_under_xla_and_after_a_reload(tmp_path):
    identity_model(jit_compile=True).save(tmp_path / "model.keras")
    reloaded = keras.models.load_model(tmp_path / "model.keras")
    assert reloaded.jit_compile
    assert_evaluates_rightly(reloaded)


def test_replicas_merge(two_replicas):
    with two_replicas.scope():
        model = identity_model()
    assert_evaluates_rightly(model)
