"""Padding, ignored labels, missing targets and weights reach the loss, the metrics and recalibration."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesian_layers as bl
from bayesian_layers.model import outputs

L = bl.likelihoods
RANDOM = np.random.default_rng(0)
WORDS, TAGS = RANDOM.integers(1, 9, (40, 3)), RANDOM.integers(0, 3, (40, 3))
IMAGES = RANDOM.normal(size=(6, 4, 5, 3)).astype("float32")
PIXELS = (special.softmax(IMAGES / 2, -1).cumsum(-1) < RANDOM.random((6, 4, 5, 1))).sum(-1)


def padded(values, length=8, value=0):
    return np.pad(values, [(0, 0), (0, length - values.shape[1])], constant_values=value)


def metrics():
    return [
        "sparse_categorical_accuracy",
        bl.metrics.ExpectedCalibrationError(),
        bl.metrics.NegativeLogLikelihood(),
        bl.metrics.BrierScore(),
    ]


def figures(model, *data, **options):
    return model.evaluate(*data, verbose=0, return_dict=True, **options)


@pytest.fixture(scope="module")
def tagger():
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(9, 8, embeddings_initializer="he_normal", mask_zero=True)
    layers = [keras.Input((None,), dtype="int32"), embedding, bl.MCDropout(0.2), bl.DenseFlipout(3)]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical", samples=4)
    bl.set_num_examples(model, 40)
    model.compile(keras.optimizers.SGD(0.0), metrics=metrics())
    return model


def test_padding_is_not_scored_at_any_length(tagger):
    expected = figures(tagger, WORDS, TAGS)
    draws = np.take_along_axis(tagger.predictive(WORDS).draws.numpy(), TAGS[:, None, :, None], -1)
    assert expected["nll"] == pytest.approx(-np.log(draws.prod((2, 3)).mean(1)).mean(), rel=1e-5)
    for length in 8, 5:
        found = figures(tagger, padded(WORDS, length), padded(TAGS, length))
        assert found == pytest.approx(expected, rel=1e-4)
    short, long = (bl.evaluation.evaluate(tagger, padded(WORDS, n), padded(TAGS, n)) for n in (3, 8))
    assert {k: v.value for k, v in long.test.items()} == pytest.approx(
        {k: v.value for k, v in short.test.items()}, rel=1e-3
    )
    assert len(long.rows["correct"]) == TAGS.size


def test_padding_reaches_neither_the_training_loss_nor_a_temperature(tagger):
    temperatures = [
        bl.calibration.fit_temperature(tagger, padded(WORDS, n), padded(TAGS, n)).temperature for n in (3, 8)
    ]
    tagger.detach()
    assert temperatures[0] == pytest.approx(temperatures[1], rel=1e-3)
    bl.set_stochastic(tagger, False)
    logs = tagger.fit(padded(WORDS), padded(TAGS), verbose=0).history
    expected = -np.take_along_axis(special.log_softmax(tagger.network(WORDS), -1), TAGS[..., None], -1)
    bl.set_stochastic(tagger, True)
    assert logs["nll"][0] == pytest.approx(expected.sum((1, 2)).mean(), rel=1e-5)


def segmenter(likelihood):
    """Its logits are its inputs."""
    network = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Identity()])
    model = bl.BayesianModel(network, likelihood)
    model.compile(weighted_metrics=metrics())
    return model


def test_a_class_weight_goes_by_the_class_at_each_position():
    x, y = np.zeros((2, 1, 3, 3)), np.full((2, 1, 3), 2)
    logs = segmenter("categorical").fit(x, y, class_weight={2: 10}, verbose=0).history
    assert logs["loss"][0] == pytest.approx(30 * np.log(3), rel=1e-5)


@pytest.mark.parametrize("mark", [255, -100, "weight"])
def test_unlabelled_pixels_count_as_if_they_were_not_there(mark):
    kept = np.broadcast_to(np.arange(5) < 3, PIXELS.shape)
    model = segmenter(L.Categorical(ignore_class=None if mark == "weight" else mark))
    y, weight = (PIXELS, kept) if mark == "weight" else (np.where(kept, PIXELS, mark), None)
    cropped = IMAGES[:, :, :3], PIXELS[:, :, :3]
    found = figures(model, IMAGES, y, sample_weight=weight)
    assert found == pytest.approx(figures(model, *cropped), rel=1e-4)
    assert found["sparse_categorical_accuracy"] == pytest.approx(np.mean(cropped[0].argmax(-1) == cropped[1]))
    fitted = bl.calibration.fit_temperature(model, IMAGES, y, sample_weight=weight).temperature
    assert fitted == pytest.approx(bl.calibration.fit_temperature(model, *cropped).temperature, rel=1e-3)


def test_a_weight_for_each_pixel_multiplies_its_nll():
    weight = RANDOM.random(PIXELS.shape)
    each = -np.take_along_axis(special.log_softmax(IMAGES, -1), PIXELS[..., None], -1)[..., 0]
    logs = segmenter("categorical").fit(IMAGES, PIXELS, sample_weight=weight, verbose=0).history
    assert logs["loss"][0] == pytest.approx((weight * each).sum((1, 2)).mean(), rel=1e-5)


@pytest.mark.parametrize("kind", [L.Gaussian, L.Gamma])
def test_nan_targets_are_left_out_where_asked_for(kind):
    x, y = IMAGES.reshape(-1, 3), np.exp(RANDOM.normal(size=(120, 2)))
    missing = np.where(np.arange(120)[:, None] < [120, 50], y, np.nan)
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(kind().units(2))])
    with pytest.raises(ValueError, match="ignore_nan=True"):
        bl.BayesianModel(network, kind()).fit_posterior(x, missing)
    model = bl.BayesianModel(network, kind(ignore_nan=True))
    model.fit_posterior(x, missing)
    errors = missing - model.predict(x)["mean"]
    if kind is L.Gaussian:
        np.testing.assert_allclose(model.likelihood.scale, np.sqrt(np.nanmean(errors**2, 0)), 1e-4)
    model.compile(keras.optimizers.SGD(0.01), metrics=["mae"])
    assert figures(model, x, missing)["mae"] == pytest.approx(np.nanmean(abs(errors)), rel=1e-4)
    losses = model.fit(x, missing, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_gp_heads_posterior_leaves_padding_out():
    head = bl.RandomFeatureGaussianProcess(3, num_features=16)
    layers = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(9, 4, mask_zero=True), head]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical", samples=2)
    variances = []
    for length in 3, 8:
        model.fit_posterior(padded(WORDS, length), padded(TAGS, length))
        variances.append(model.predictive(WORDS).parameters.latent_variance)
    np.testing.assert_allclose(*variances, rtol=1e-3)


def test_large_outputs_are_predicted_a_few_rows_at_a_time_with_the_same_answers(monkeypatch):
    network = keras.Sequential([keras.Input((None, None, 3)), bl.Conv2DFlipout(3, 1)])
    model = bl.BayesianModel(network, "categorical", samples=4)
    steps = []
    counting = [keras.callbacks.LambdaCallback(on_test_batch_end=lambda batch, logs: steps.append(1))]
    model.compile(metrics=metrics())
    stream = tf.data.Dataset.from_tensors((IMAGES, PIXELS))
    whole = model.predict(IMAGES)["mean"], figures(model, stream)
    monkeypatch.setattr(outputs, "DRAWN_ENTRIES", 2 * 4 * IMAGES[0].size)
    assert [len(part) for part in model.iter_predictive(stream)] == [2, 2, 2]
    np.testing.assert_allclose(model.predict(stream, steps=1)["mean"], whole[0], 1e-5)
    for data in (stream,), (IMAGES, PIXELS):
        assert figures(model, *data, callbacks=counting) == pytest.approx(whole[1], rel=1e-4)
    assert len(steps) == 6


def test_the_mask_passes_through_stacked_recurrent_layers():
    layers = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(9, 4, embeddings_initializer="he_normal", mask_zero=True),
        keras.layers.LSTM(3, return_sequences=True),
        keras.layers.Bidirectional(keras.layers.SimpleRNN(3, return_sequences=True)),
        keras.layers.Dense(3),
    ]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical")
    short, long = (model.predictive(padded(WORDS, n)).log_prob(padded(TAGS, n)) for n in (3, 8))
    np.testing.assert_allclose(long, short, 1e-5)
