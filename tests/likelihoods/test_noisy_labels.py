"""`HeteroscedasticCategorical`, against quadrature and plain Monte Carlo in float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bayesian_layers as bl
from bayesian_layers.predictive import Parameters

Noisy = bl.likelihoods.HeteroscedasticCategorical


def predictive_of(likelihood, outputs, variance=None):
    parameters = likelihood.parameters(tf.constant(outputs, tf.float32), variance)
    return bl.Predictive(likelihood, Parameters(parameters))


@settings(max_examples=10)
@given(st.lists(st.floats(-2, 2), min_size=6, max_size=6), st.floats(0.5, 3))
def test_two_classes_get_the_logistic_normal_integral(outputs, temperature):
    loc, raw_scale, factors = np.reshape(outputs, (3, 2))
    deviation = np.sqrt(np.sum(np.logaddexp(0, raw_scale) ** 2) + (factors[1] - factors[0]) ** 2)
    nodes, weights = special.roots_hermitenorm(200)
    expected = np.average(special.expit((loc[1] - loc[0] + deviation * nodes) / temperature), weights=weights)
    for samples, tolerance in (64, 0.05), (20_000, 0.005):
        likelihood = Noisy(rank=1, temperature=temperature, noise_samples=samples)
        assert float(predictive_of(likelihood, [[outputs]]).mean[0, 1]) == pytest.approx(
            expected, abs=tolerance
        )


def test_the_noise_is_correlated_as_the_factors_say_and_is_not_epistemic():
    random = np.random.default_rng(0)
    outputs = random.normal(0, 1.5, (4, 2, 12))
    loc, scale, factors = outputs[..., :3], np.logaddexp(0, outputs[..., 3:6]), outputs[..., 6:]
    shared = np.einsum("ndkr,sr->sndk", factors.reshape(4, 2, 3, 2), random.normal(size=(40_000, 2)))
    draws = special.softmax(loc + shared + scale * random.normal(size=shared.shape), -1).mean(0)
    information = stats.entropy(draws.mean(1), axis=-1) - stats.entropy(draws, axis=-1).mean(1)

    likelihood = Noisy(rank=2, noise_samples=40_000)
    two, one = predictive_of(likelihood, outputs), predictive_of(likelihood, outputs[:, :1])
    np.testing.assert_allclose(two.draws, draws, atol=0.007)
    np.testing.assert_allclose(two.mutual_information, information, atol=0.005)
    np.testing.assert_allclose(
        two.log_prob([0, 1, 2, 0]), np.log(draws.mean(1)[range(4), [0, 1, 2, 0]]), 0.03
    )
    assert not np.any(one.mutual_information) and not np.any(one.epistemic_variance)


def test_without_noise_it_is_the_categorical_one_even_for_huge_logits_and_under_a_gp_head():
    logits, variance = np.array([[[3.0, -1.0, 0.5]], [[500.0, -500.0, 0.0]]]), tf.fill([2, 1, 9], 4.0)
    outputs = np.concatenate([logits, np.full_like(logits, -50), np.zeros_like(logits)], -1)
    ours = predictive_of(Noisy(rank=1, temperature=2), outputs, variance)
    expected = logits / 2 / np.sqrt(1 + np.pi / 8 * 4)
    np.testing.assert_allclose(ours.parameters.draws, expected, atol=1e-4)


def test_a_temperature_reaches_the_confidence_and_the_energy_is_that_of_the_logits():
    outputs = np.random.default_rng(0).normal(size=(4, 1, 24))
    predictive = predictive_of(Noisy(), outputs)
    tempered = bl.calibration.Temperature(2.0).adjust(predictive)
    expected = special.softmax(np.log(predictive.mean) / 2, -1)
    np.testing.assert_allclose(tempered.confidence, expected.max(-1), 1e-5)
    energy = bl.evaluation.ood_scores(predictive)["energy"]
    np.testing.assert_allclose(energy, -special.logsumexp(outputs[:, 0, :3], -1), atol=1e-5)


def test_a_saved_model_answers_the_same_in_any_batch(tmp_path):
    likelihood = Noisy(rank=2, temperature=1.5, noise_samples=8, ignore_class=-1)
    network = keras.Sequential([keras.Input((None, 2)), bl.DenseRank1(likelihood.units(3), ensemble_size=2)])
    model, x = bl.BayesianModel(network, likelihood, samples=2), np.random.normal(size=(5, 4, 2))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.likelihood.get_config() == likelihood.get_config()
    np.testing.assert_allclose(loaded.predictive(x[3:4, :2]).mean, model.predictive(x).mean[3:4, :2], 1e-5)


def test_the_values_of_the_noise_never_change():
    """A file holds no noise, so its predictions rest on these."""
    mean = predictive_of(Noisy(), np.sin(np.arange(24.0))[None, None]).mean[0]
    np.testing.assert_allclose(mean, [0.2115198, 0.3659482, 0.4225320], atol=1e-6)


def test_bad_arguments_and_widths_are_named():
    for options in {"rank": 0}, {"temperature": 0}, {"noise_samples": 7}:
        with pytest.raises(ValueError, match=next(iter(options))):
            Noisy(**options)
    for width in 8, 20:
        with pytest.raises(ValueError, match=rf"units\(classes\).* Received: {width}"):
            bl.BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(width)]), Noisy())
