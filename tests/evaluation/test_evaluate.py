"""`evaluate` and `evaluate_shift` against scikit-learn and closed forms."""

import tracemalloc

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import sklearn.covariance
import sklearn.metrics
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers import shift
from bayesian_layers.evaluation import ODIN, Mahalanobis, evaluate, evaluate_shift, ood_scores

EYE = np.eye(4)


def test_figures_and_intervals_of_a_wrapped_plain_classifier(linear_model, classes):
    x, y = classes
    p, votes = scipy.special.softmax(x.astype(float), -1), 3 * EYE[y] + 1
    found = evaluate(
        linear_model([EYE], "categorical"), x, y, ood=x[:500] / 3, label_counts=votes, batch_size=700
    )
    accuracy = np.mean(x.argmax(-1) == y)
    assert found.test["accuracy"].value == pytest.approx(accuracy)
    assert found.test["nll"].value == pytest.approx(sklearn.metrics.log_loss(y, p), rel=1e-5)
    assert found.test["human_cross_entropy"].value == pytest.approx(
        -(votes / 7 * np.log(p)).sum(1).mean(), rel=1e-5
    )
    assert found.test["ece"].value == pytest.approx(
        float(bl.metrics.ExpectedCalibrationError()(y, p)), abs=1e-6
    )
    assert found.test["adaptive_ece"].value == pytest.approx(
        float(bl.metrics.AdaptiveCalibrationError()(y, p)), abs=1e-5
    )
    _, low, high = found.test["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / len(y)), rel=0.2)
    assert all(low < value < high for value, low, high in found.test.values())

    logits = np.concatenate([x, x[:500] / 3]).astype(float)
    evidence, p = np.exp(logits).sum(1), scipy.special.softmax(logits, -1)
    scores = {
        "confidence": 1 - p.max(1),
        "entropy": scipy.stats.entropy(p, axis=1),
        "energy": -np.log(evidence),
        "dempster_shafer": 4 / (4 + evidence),
    }
    assert set(found.ood) == set(scores)
    for name, score in scores.items():
        np.testing.assert_allclose(found.test_scores[name], score[:4000], atol=1e-5)
        value, low, high = found.ood[name]["auroc"]
        assert (
            low
            < value
            == pytest.approx(sklearn.metrics.roc_auc_score(np.arange(4500) >= 4000, score), abs=1e-5)
        )
        assert 0.005 < high - low < 0.06
    assert "auroc by energy" in str(found)


def test_regression_and_the_batching_does_not_matter(linear_model, line):
    x, y = (part[:600] for part in line)
    model = linear_model([[[1.9]], [[2.1]]], bl.likelihoods.Gaussian(1.5))
    found = evaluate(model, x, y, ood=x + 100)
    assert found.test["rmse"].value == pytest.approx(
        sklearn.metrics.root_mean_squared_error(y, 2 * x), rel=1e-5
    )
    assert found.test["coverage_90"].low < 0.9 < found.test["coverage_90"].high
    assert found.ood["variance"]["auroc"].value == 1
    streamed = evaluate(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(170))
    np.testing.assert_allclose(list(streamed.test.values()), list(found.test.values()), rtol=1e-4)


def test_several_labels_a_row_and_a_single_row(linear_model, classes):
    x, y = (part[:50] for part in classes)
    model = linear_model([EYE, 2 * EYE], "bernoulli")
    assert evaluate(model, x, EYE[y], ood=x).test["accuracy"].value == pytest.approx(
        np.mean((x > 0) == EYE[y])
    )
    assert np.isfinite(list(evaluate(model, x[:1], EYE[y[:1]]).test.values())).all()


def test_memory_beyond_the_rows_is_flat(linear_model):
    model, peaks = linear_model([np.eye(100), 2 * np.eye(100)], "categorical"), []
    x = np.random.default_rng(0).normal(size=(5000, 100)).astype("float32")
    y = x.argmax(-1)
    for rows in (500, 1000, 5000):  # The first traces the model.
        tracemalloc.start()
        evaluate(model, x[:rows], y[:rows], batch_size=500, resamples=2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 4000 < 100  # Bytes a row; its probabilities alone would take 400.


def test_gp_variance_is_a_score_and_rises_away_from_the_data(classes):
    x, y = (part[:200] for part in classes)
    model = bl.BayesianModel(
        keras.Sequential(
            [keras.Input((4,)), bl.RandomFeatureGaussianProcess(4, num_features=256, length_scale=4)]
        ),
        "categorical",
    )
    model.fit_posterior(x, y)
    near, far = (ood_scores(model.predictive(rows))["gp_variance"] for rows in (x, x + 100))
    assert bl.metrics.ood_detection(near, far)["auroc"] > 0.99


def test_mahalanobis_matches_scikit_learn(classes):
    x, y = (part[:600] for part in classes)
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(4)])
    features = network.layers[0](x).numpy().astype(float)
    means = np.stack([features[y == k].mean(0) for k in range(4)])
    covariance = sklearn.covariance.EmpiricalCovariance(assume_centered=True).fit(features - means[y])
    expected = np.min([covariance.mahalanobis(features - mean) for mean in means], 0)
    np.testing.assert_allclose(
        Mahalanobis(bl.BayesianModel(network, "categorical"), x, y)(x), expected, rtol=1e-3
    )


def test_odin_matches_its_formula(linear_model, classes):
    x = classes[0][:50]
    kernel = np.random.default_rng(0).normal(size=(4, 4))
    p = scipy.special.softmax(x @ kernel / 10, -1)
    moved = x + 0.3 * np.sign((EYE[p.argmax(-1)] - p) @ kernel.T)
    found = ODIN(linear_model([kernel], "categorical"), temperature=10, epsilon=0.3)(x)
    np.testing.assert_allclose(found, 1 - scipy.special.softmax(moved @ kernel / 10, -1).max(-1), atol=1e-5)


def test_odin_reaches_through_the_draws(classes):
    model = bl.BayesianModel(
        keras.Sequential([keras.Input((4,)), bl.DenseRank1(8), keras.layers.Dense(4)]), "categorical"
    )
    still, moved = (ODIN(model, temperature=1, epsilon=epsilon)(classes[0][:50]) for epsilon in (0, 0.01))
    assert (moved < still).all()


def test_shift_figures_are_means_over_the_sets(linear_model):
    random = np.random.default_rng(0)
    images, kernel = random.integers(256, size=(300, 4, 4), dtype="uint8"), random.normal(size=(16, 3))

    def sets():
        return shift.corrupted_sets(
            images, y, preprocess=flat, corruptions=["fog", "contrast"], severities=[1, 5]
        )

    def flat(batch):
        return batch.reshape(-1, 16) / 255 - 0.5

    y = (flat(images) @ kernel).argmax(-1)
    found = evaluate_shift(linear_model([kernel], "categorical"), sets())
    logits = [np.concatenate([x for x, _ in each.batches]) @ kernel for each in sets()]
    losses = [sklearn.metrics.log_loss(y, scipy.special.softmax(each, -1)) for each in logits]
    assert found.mean["nll"].value == pytest.approx(np.mean(losses), rel=1e-5)
    assert found.by_severity[5]["nll"].value == pytest.approx(np.mean(losses[1::2]), rel=1e-5)
    assert found.by_corruption["fog"]["nll"].value == pytest.approx(np.mean(losses[:2]), rel=1e-5)
    assert found.mean["accuracy"].value == pytest.approx(np.mean(np.argmax(logits, -1) == y))


def test_bad_arguments(linear_model, classes):
    x, y = (part[:20] for part in classes)
    model, dataset = linear_model([EYE], "categorical"), tf.data.Dataset.from_tensors((x, y))
    for arguments, options, message in [
        ((x,), {}, "pass `y`"),
        ((x, y + 1), {}, "from 0 to 3"),
        ((x[:0], y[:0]), {}, "some rows"),
        ((x * np.nan, y), {}, "finite inputs"),
        ((dataset.repeat(),), {}, "endless"),
        ((x, y), {"ood": x[:0]}, "some rows in `ood`"),
        ((x, y), {"label_counts": EYE}, "each of the 20 rows"),
        ((x, y), {"ood": x, "scores": {"mine": lambda batch: [1.0]}}, "one number for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(model, *arguments, **options)


def test_a_few_right_answers_do_not_prove_a_perfect_accuracy():
    found = bl.evaluation.evaluate({"mean": np.array([[0.9, 0.1], [0.2, 0.8], [0.7, 0.3]])}, [0, 1, 0])
    exact = scipy.stats.binomtest(3, 3).proportion_ci()
    assert found.test["accuracy"] == pytest.approx((1, *exact))
