import math

import keras
import numpy as np
import pytest
import scipy.special

import bayesian_layers as bl

_generator = np.random.default_rng(0)
X, NEW = (_generator.normal(size=(rows, 2)).astype("float32") for rows in (80, 200))
LABELS = np.digitize(X[:, 0], [-0.5, 0.5])


def head_model(units, likelihood, samples=4, **options):
    """A head with arbitrary weights, and its features in float64."""
    head = bl.RandomFeatureGaussianProcess(units, num_features=16, amplitude=2.0, use_bias=False, **options)
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), head]), likelihood, samples=samples)
    head.kernel.assign(np.random.default_rng(1).normal(size=head.kernel.shape))
    return model, head, lambda x: head.random_features(x).numpy().astype(np.float64)


def variance_of(features, training, weight):
    precision = np.eye(features.shape[1]) + training.T @ (weight[:, None] * training)
    return np.sum(features * np.linalg.solve(precision, features.T).T, 1)


@pytest.mark.parametrize(("laplace", "units"), [("logistic", 1), ("logistic", 3), ("multiclass", 3)])
def test_laplace_posteriors_are_their_formulas_however_the_rows_arrive(laplace, units):
    model, head, features = head_model(units, "bernoulli" if units == 1 else "categorical", laplace=laplace)
    model.fit_posterior(X[:50])
    bl.gp.update_posterior(model, X[50:])
    logits = features(X) @ head.kernel.numpy()
    p = scipy.special.expit(logits) if units == 1 else scipy.special.softmax(logits, 1)
    weights = (p * (1 - p)).T if laplace == "multiclass" else [(p * (1 - p)).max(1)] * units
    expected = np.stack([variance_of(features(NEW), features(X), weight) for weight in weights], 1)
    np.testing.assert_allclose(model.predictive(NEW).parameters.latent_variance[:, 0], expected, rtol=1e-4)
    assert head.posterior.batch_shape == [units]


def test_sampled_prediction_averages_the_posterior():
    model, head, features = head_model(3, "categorical", 1500, prediction="sampled", laplace="multiclass")
    model.fit_posterior(X[:10])
    logits = np.einsum("rf,skf->rsk", features(NEW[:20]), head.posterior.sample(20_000, seed=0))
    found, expected = model.predictive(NEW[:20]), scipy.special.softmax(logits, -1)
    np.testing.assert_allclose(found.mean, expected.mean(1), atol=0.03)
    np.testing.assert_allclose(found.epistemic_variance, expected.var(1), atol=0.015)
    np.testing.assert_allclose(found.mean, np.mean(found.draws, 1), atol=1e-6)


def test_new_rows_give_the_regression_posterior_of_all_rows():
    model, head, features = head_model(1, bl.likelihoods.Gaussian(0.5, target_mean=3.0, target_scale=2.0))
    y, weight = 3 + 2 * np.sin(2 * X[:, :1]), np.linspace(0.5, 2, 80)

    def mode(rows):
        phi, w = features(X[rows]), 16 * weight[rows, None]
        return np.linalg.solve(np.eye(16) + phi.T @ (w * phi), phi.T @ (w * (y[rows] - 3) / 2))

    with pytest.raises(ValueError, match="is missing"):
        bl.gp.update_posterior(model, X, y)
    head.kernel.assign(mode(slice(10)))
    model.fit_posterior(X[:10], y[:10], sample_weight=weight[:10])
    bl.gp.update_posterior(model, X[10:], y[10:], sample_weight=weight[10:])
    found = model.predictive(NEW)
    np.testing.assert_allclose(found.mean, 3 + 2 * features(NEW) @ mode(slice(None)), atol=0.01)
    expected = 4 * variance_of(features(NEW), features(X), 16 * weight)
    np.testing.assert_allclose(found.epistemic_variance[:, 0], expected, rtol=1e-3)
    assert head.known_examples.numpy() == 10


def test_new_labelled_rows_move_a_classifier_to_the_new_mode():
    model, head, features = head_model(3, "categorical", laplace="multiclass")
    model.fit_posterior(NEW[:20])
    before, precision = head.kernel.numpy(), head.precision.numpy()
    bl.gp.update_posterior(model, X, LABELS)
    shift = head.kernel.numpy() - before
    pull = features(X).T @ (np.eye(3)[LABELS] - scipy.special.softmax(features(X) @ head.kernel.numpy(), 1))
    np.testing.assert_allclose(np.einsum("kij,jk->ik", precision, shift), pull, atol=0.02)
    assert np.abs(shift).max() > 1


@pytest.mark.parametrize("prediction", ["mean-field", "sampled"])
def test_the_fitted_factor_minimises_validation_nll_and_is_saved(prediction, tmp_path):
    model, head, features = head_model(3, "categorical", 16, prediction=prediction)
    head.kernel.assign(3 * head.kernel)
    model.fit_posterior(X)
    logits, generator = features(NEW) @ head.kernel.numpy(), np.random.default_rng(2)
    labels = np.argmax(logits / 2 + generator.gumbel(size=logits.shape), 1)
    if prediction == "sampled":
        deviations = model.predictive(NEW).parameters.draws.numpy() - logits[:, None]

    def nll(factor):
        if prediction == "sampled":
            adjusted = logits[:, None] + (factor / (math.pi / 8)) ** 0.5 * deviations
        else:
            variance = variance_of(features(NEW), features(X), np.ones(80))
            adjusted = (logits / np.sqrt(1 + factor * variance[:, None]))[:, None]
        return -np.log(scipy.special.softmax(adjusted, -1).mean(1)[np.arange(200), labels]).mean()

    factor = bl.gp.fit_mean_field_factor(model, NEW, labels)
    assert nll(factor) < min(nll(factor * 1.2), nll(factor / 1.2), nll(math.pi / 8) - 0.02)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert -np.mean(loaded.predictive(NEW).log_prob(labels)) == pytest.approx(nll(factor), rel=1e-4)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="'logistic', 'multiclass'"):
        bl.RandomFeatureGaussianProcess(2, laplace="poisson")
    with pytest.raises(ValueError, match="for regression"):
        head_model(1, bl.likelihoods.Gaussian(1.0), laplace="logistic")[0].fit_posterior(X)
    plain = bl.BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]), "categorical")
    with pytest.raises(ValueError, match="RandomFeatureGaussianProcess"):
        bl.gp.fit_mean_field_factor(plain, X, LABELS)
