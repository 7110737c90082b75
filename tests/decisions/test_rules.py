"""Deferral, open-set and cost rules against brute force, and through saving and export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import bayesian_layers as bl
from bayesian_layers.decisions import Deferral, LeastCost, OpenSet


def binary(classes, confidence):
    confidence = np.asarray(confidence)
    return classes(np.stack([confidence, 1 - confidence], -1)[:, None])


@given(st.integers(0, 1000), st.sampled_from([0.05, 0.2, 0.4]))
def test_deferral_answers_as_many_rows_as_the_error_rate_allows(classes, seed, rate):
    random = np.random.default_rng(seed)
    confidence = np.append(random.integers(11, 19, 40) / 20, 0.99)  # With ties.
    wrong = np.append(random.random(40) > confidence[:40], False)
    predictive = binary(classes, confidence)
    accept = Deferral.fit(predictive, wrong.astype(int), error_rate=rate).outputs(predictive)["accept"]
    lowest = min(level for level in confidence if wrong[confidence >= level].mean() <= rate)
    np.testing.assert_array_equal(accept, confidence >= lowest)


def test_a_budget_defers_the_least_certain_rows(classes, values):
    predictive = binary(classes, [0.9, 0.6, 0.2, 0.7, 0.95])
    assert Deferral.fit(predictive, budget=0.4).outputs(predictive)["decision"].numpy().tolist() == [
        0,
        -1,
        1,
        -1,
        0,
    ]
    assert Deferral.fit(predictive, budget=0).outputs(binary(classes, [0.5]))["accept"][0]
    predictive = values(np.outer([1, 4, 2, 3], [-1, 1]))
    assert Deferral.fit(predictive, budget=0.3).outputs(predictive)["accept"].numpy().tolist() == [1, 0, 1, 1]


def test_unreachable_targets_and_bad_arguments(classes):
    predictive = binary(classes, [0.9, 0.8, 0.7, 0.6])
    for message, y, options in [
        ("lowest is 0.25, deferring 0.0%", [1, 0, 0, 0], {"error_rate": 0.1}),
        ("within the budget", [0, 0, 1, 1], {"error_rate": 0, "budget": 0.25}),
        ("labels `y` for the 4 rows", [0], {"error_rate": 0.1}),
        ("from 0 to 1", [0, 0, 0, 2], {"error_rate": 0.1}),
        ("a share", None, {"budget": 10}),
        ("a target", None, {}),
        ("same mutual_information", None, {"budget": 0.5, "score": "mutual_information"}),
    ]:
        with pytest.raises(ValueError, match=message):
            Deferral.fit(predictive, y, **options)
    with pytest.raises(ValueError, match="at least 19 validation rows"):
        OpenSet.fit(predictive, false_alarm_rate=0.05)


def test_open_set_false_alarms_are_exactly_the_rate_over_all_rotations(classes):
    predictive = binary(classes, np.linspace(0.55, 0.95, 20))
    known = [
        OpenSet.fit(predictive[np.arange(20) != i], false_alarm_rate=0.15).outputs(predictive)["known"][i]
        for i in range(20)
    ]
    np.testing.assert_array_equal(known, np.arange(20) >= 3)


@pytest.mark.parametrize("quantile", [None, 0.3, 0.9, 1.0])
def test_least_cost_matches_numpy(classes, quantile):
    random = np.random.default_rng(0)
    draws, costs = random.dirichlet(np.ones(3), (50, 10)), random.random((3, 4))
    by_draw = draws @ costs
    expected = np.quantile(by_draw, quantile, axis=1, method="inverted_cdf") if quantile else by_draw.mean(1)
    outputs = LeastCost(costs, quantile=quantile).outputs(classes(draws))
    np.testing.assert_array_equal(outputs["action"], expected.argmin(1))
    np.testing.assert_allclose(outputs["cost"], expected.min(1), atol=1e-6)


def test_bad_cost_matrices(classes):
    for costs in ([1, 2], [[1, 2], [3]], [[np.nan, 1], [0, 1]]):
        with pytest.raises(ValueError, match=r"\[classes, actions\]"):
            LeastCost(costs)
    with pytest.raises(ValueError, match=r"shape \[2, actions\]"):
        LeastCost(np.ones((3, 2))).outputs(binary(classes, [0.9]))


def test_decisions_are_saved_and_exported_with_a_bernoulli_model(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
    model = bl.BayesianModel(keras.Sequential([keras.Input((3,), name="x"), bl.DenseRank1(1)]), "bernoulli")
    predictive = model.predictive(x)
    rules = [
        Deferral.fit(predictive, np.asarray(predictive.mean)[:, 0] > 0.5, error_rate=0, budget=0.1),
        Deferral.fit(predictive, budget=0.25),
        OpenSet.fit(predictive, false_alarm_rate=0.1, score="entropy"),
        LeastCost([[0, 1], [3, 0]], quantile=0.9),
    ]
    assert np.all(rules[0].outputs(predictive)["accept"])
    for rule in rules:
        model.attach(rule)
    model.save(tmp_path / "model.keras")
    keras.models.load_model(tmp_path / "model.keras").export(tmp_path / "1")
    serve = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    served = serve(x=tf.constant(np.concatenate([x, np.full((1, 3), np.nan, "float32")])))
    assert np.sum(served["decision"][:40] == -1) == 10
    np.testing.assert_array_equal(served["action"][:40], rules[3].outputs(predictive)["action"])
    np.testing.assert_array_equal(served["decision"][:40], rules[1].outputs(predictive)["decision"])
    assert np.sum(served["label"][:40] == -1) in (3, 4)  # The threshold is one row's own score.
    assert [served[key][40] for key in ("accept", "decision", "label", "action")] == [False, -1, -1, -1]
