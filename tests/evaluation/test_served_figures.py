"""`evaluate` on logged responses gives the model's own figures, and no others."""

import json

import numpy as np
import pytest
import scipy.special
import scipy.stats

import bayesian_layers as bl
from bayesian_layers.evaluation import evaluate


def logged(answers):
    rows = zip(*(values.tolist() for values in answers.values()), strict=True)
    return json.dumps({"predictions": [dict(zip(answers, row, strict=True)) for row in rows]})


def assert_same(found, own):
    for name in set(found.test) & set(own.test):
        assert found.test[name] == pytest.approx(own.test[name], rel=1e-3, abs=1e-5), name


def test_a_classifiers_responses(linear_model, classes):
    x, y = (part[:400] for part in classes)
    model, weight = linear_model([np.eye(4), 1.5 * np.eye(4)], "categorical"), np.arange(200) % 3
    bl.calibration.fit_conformal(model, x[200:], y[200:])
    options, x, y = {"sample_weight": weight, "resamples": 20}, x[:200], y[:200]
    own = evaluate(model, x, y, ood=x / 5, **options)
    found = evaluate(logged(model.predict(x)), y, ood=model.predict(x / 5), **options)
    assert set(own.test) - set(found.test) == {"disagreement", "normalized_disagreement", "pairwise_kl"}
    assert_same(found, own)
    assert found.ood["entropy"]["auroc"] == pytest.approx(own.ood["entropy"]["auroc"])
    np.testing.assert_allclose(found.rows["confidence"], own.rows["confidence"], 1e-6)


def test_a_regressions_responses_assume_no_family(linear_model, line):
    x, y = (part[:400] for part in line)
    model = linear_model([[[2.0]], [[1.5]]], bl.likelihoods.Gaussian(1.0))
    bl.calibration.fit_conformal(model, x[200:], y[200:])
    answers = model.predict(x)
    found, own = evaluate(answers, y, resamples=20), evaluate(model, x, y, resamples=20)
    assert set(own.test) - set(found.test) == {"nll", "crps", "coverage_90", "calibration_error"}
    assert_same(found, own)
    normal = scipy.stats.norm(answers["mean"][:, 0], answers["variance"][:, 0] ** 0.5)
    assert found.test["normal_nll"].value == pytest.approx(-normal.logpdf(y).mean())
    assert "`crps`" in str(found)
    with pytest.raises(KeyError, match="do not say what the distribution is"):
        found.test["nll"]


def test_refused_rows_and_missing_targets_are_left_out_and_counted():
    mean, lower = np.array([1.0, np.nan, 3, 4]), np.array([0, np.nan, 2, 4.5])
    found = evaluate({"mean": mean, "lower": lower, "upper": lower + 2}, [2, 2, None, 7], resamples=5)
    assert {name: one.value for name, one in found.test.items()} == pytest.approx(
        {"rmse": 5**0.5, "mae": 2, "conformal_coverage": 0.5, "conformal_size": 2}
    )
    assert [note[-2] for note in found.notes[:2]] == ["1", "1"]


def test_several_labels_have_no_joint_nll(classes):
    p, y = scipy.special.expit(classes[0][:50]), np.eye(4)[classes[1][:50]]
    found = evaluate({"mean": p, "confidence": np.maximum(p, 1 - p)}, y, resamples=5).test
    assert "nll" not in found
    assert found["marginal_nll"].value == pytest.approx(-scipy.stats.bernoulli(p).logpmf(y).mean())
    assert found["accuracy"].value == pytest.approx(np.mean((p > 0.5) == y))


def test_labels_are_placed_by_the_predictions_or_asked_for():
    mean = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
    answers, nll = (
        {"mean": mean, "prediction": np.array([b"ant", b"cat"], object)},
        -np.log([0.2, 0.6]).mean(),
    )
    assert evaluate(answers, ["bee", "cat"], resamples=2).test["nll"].value == pytest.approx(nll)
    assert evaluate(answers, [1, 2], resamples=2).test["nll"].value == pytest.approx(nll)
    numbered = answers | {"prediction": ["1", "10"]}
    assert evaluate(numbered, [2, 10], resamples=2).test["nll"].value == pytest.approx(nll)
    for source in answers, {"mean": mean}:
        with pytest.raises(ValueError, match="classes="):
            evaluate(source, ["dog", "cat"])
    found = evaluate(answers, ["dog", "cat"], classes=["ant", "dog", "cat"], resamples=2)
    assert found.test["nll"].value == pytest.approx(nll)
