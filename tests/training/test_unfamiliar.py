"""Blanks, unknown categories, new groups and later dates widen a row by what not knowing costs."""

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import bayesian_layers as bl
from bayesian_layers._compat.private import layers_of
from bayesian_layers.data import ArrayRows, read_frame
from bayesian_layers.data.columns.frames import frame_inputs
from bayesian_layers.data.rows import join_rows
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.folds import Folds
from bayesian_layers.training.networks import flat_features
from bayesian_layers.training.trial import Held
from bayesian_layers.training.unfamiliar import measure_costs, unweighted
from bayesian_layers.training.update import _renew_costs

A, B, C, NOISE = np.random.default_rng(0).normal(size=(4, 600))
# `twin` tells 0.8 of the variance of `b`.
FRAME = pd.DataFrame(
    {"a": A, "b": B, "twin": 0.8**0.5 * B + 0.2**0.5 * NOISE, "side": np.where(C > 0, "r", "l")}
)


def linear_model(likelihood, kernel, labels=None):
    """Its outputs are (a, b, twin, left, right) @ kernel."""
    names = () if labels is None else list("xyz")[: len(kernel[0])]
    dataset = read_frame(FRAME, A[:, None] if labels is None else np.int32(labels), class_names=names)
    inputs, features = flat_features(dataset)
    head = keras.layers.Dense(len(kernel[0]), use_bias=False)
    model = bl.BayesianModel(keras.Model(inputs, head(features)), likelihood)
    head.set_weights([np.float32(kernel)])
    measure_costs(model, dataset, {})
    return model, lambda **changes: frame_inputs(FRAME.assign(**changes), dataset.schema, notes=[])


def test_a_blank_adds_the_variance_that_the_other_columns_leave(tmp_path):
    model, rows = linear_model(bl.likelihoods.Gaussian(0.5), [[2], [3], [0], [-1], [1]])
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    for changes, added in [
        ({}, 0),
        ({"twin": None}, 0),
        ({"a": None}, 4),
        ({"b": None}, 9 * 0.2),
        ({"b": None, "twin": None}, 9),
        ({"a": None, "side": None}, 4 + 1),
        ({"side": "up"}, 1.5),
    ]:
        found = model.predict(rows(**changes), verbose=0)
        np.testing.assert_allclose(found["epistemic_variance"], added, rtol=0.15, atol=1e-5)
        np.testing.assert_allclose(found["variance"] - found["epistemic_variance"], 0.25, rtol=1e-4)
        assert (found["missing_input"] == (None in changes.values())).all()
        assert (found["unseen_category"] == ("side" in changes)).all()


def test_a_blank_keeps_the_total_of_counts_and_spreads_them_as_the_column_would():
    model, rows = linear_model(bl.likelihoods.Poisson(target_scale=20), [[0.6], [0], [0], [0], [0]])
    whole, blank = model.predictive(rows()), model.predictive(rows(a=None))
    np.testing.assert_allclose(blank.mean, np.mean(whole.mean), rtol=0.03)
    np.testing.assert_allclose(blank.variance, np.mean(whole.mean) + np.var(whole.mean), rtol=0.25)


def test_a_blank_softens_probabilities_to_their_average_over_the_column():
    model, rows = linear_model("categorical", [[0, 3], [0, 0], [0, 0], [0, -2], [0, 2]], A > 0)
    found = model.predict(rows(a=None), verbose=0)["mean"][C > 0, 1]
    np.testing.assert_allclose(found, special.expit(3 * A + 2).mean(), atol=0.04)


@given(
    st.lists(st.integers(0, 11), min_size=20, max_size=60).filter(lambda s: len(set(s)) > 8), st.booleans()
)
def test_no_member_trains_on_a_subject_that_it_holds_out(subjects, shared):
    subjects = np.array(subjects)
    folds = Folds.of_subjects(subjects, 2, 5, np.random.default_rng(0), 4 if shared else None)
    for trained, held in zip(np.vstack(folds.trained), np.vstack(folds.held), strict=True):
        assert not set(subjects[trained]) & set(subjects[held]) or set(subjects[held]) == set(subjects)
    assert (folds.by_row(folds.held) == folds.rows[:, None, None]).all()


def visits(people, months, seed):
    """Each person has an effect of deviation 1, and the level rises by 0.4 in each of the last months."""
    random, (person, month) = np.random.default_rng(seed), (v.ravel() for v in np.meshgrid(people, months))
    dose, effects = random.normal(size=len(person)), np.random.default_rng(0).normal(size=1000)
    seen = pd.Timestamp("2024-01-01") + pd.to_timedelta(28 * month, "D")
    y = 2 * dose + effects[person] + 0.4 * np.maximum(month - 7, 0) + 0.2 * random.normal(size=len(person))
    return pd.DataFrame({"patient": [f"p{one}" for one in person], "seen": seen, "dose": dose}), y


@pytest.mark.parametrize(("method", "epochs"), [("auto", None), ("deterministic", 30)])
def test_each_rows_own_case_sets_its_spread(method, epochs):
    known, new, past, coming = range(100), range(100, 700), range(10), (10, 11)
    regressor = bl.estimators.BayesianRegressor(method, epochs=epochs, random_state=0, verbose=False)
    regressor.fit(*visits(known, past, 1))
    widths = []
    for people, months in (known, past), (known, coming), (new, past), (new, coming):
        frame, y = visits(people, months, 2)
        lower, upper = regressor.predict_interval(frame)
        assert 0.83 < np.mean((lower <= y) & (y <= upper)) <= (1 if months == coming else 0.97)
        widths.append(np.mean(upper - lower))
    assert widths[0] < min(widths[1:3]) / 1.5 and max(widths[1:3]) < widths[3]

    frame, y = visits(known, [9], 3)  # The trial has not seen this month, and would be 0.8 short.
    assert abs(np.mean(y - regressor.predict(frame))) < 0.25
    years_on = frame.assign(seen=frame["seen"] + pd.Timedelta(days=728))
    np.testing.assert_allclose(regressor.predict(years_on), regressor.predict(frame), atol=1e-3)


@pytest.mark.parametrize("slope", [0.0, 0.01])
def test_a_trend_widens_a_row_by_how_far_it_would_have_gone_but_a_season_does_not(slope):
    def on(days):
        return pd.DataFrame({"day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")})

    dataset = read_frame(on(np.arange(600)), A[:, None])
    inputs, _ = flat_features(dataset)
    codes = ColumnCodes(**{name: dataset.statistics[name] for name in ("cycles", "latest", "time", "fills")})
    head = keras.layers.Dense(1, use_bias=False)
    model = bl.BayesianModel(keras.Model(inputs, head(codes(inputs))), bl.likelihoods.Gaussian(0.5))
    kernel = np.ones(head.kernel.shape, np.float32)  # On each of the cycles.
    kernel[0] = slope
    head.set_weights([kernel])
    measure_costs(model, dataset, {})
    ahead = np.array([-100, 0, 200, 1000, 10_000])
    found = model.predict(frame_inputs(on(599 + ahead), dataset.schema), verbose=0)["epistemic_variance"]
    np.testing.assert_allclose(found[:, 0] ** 0.5, slope * ahead.clip(0, 3 * 599), rtol=0.03, atol=0.1)
    if slope:
        assert codes.trend[1][0] / codes.trend[0][0] == pytest.approx(1800)  # Not the rows' exact span.
        before = np.array(codes.trend)
        model.attach(bl.calibration.VarianceScale(4.0))  # As an update may; the cost is to stay the same.
        _renew_costs(model, dataset.schema, None, 1.0)
        np.testing.assert_allclose(codes.trend, before / 2)


def test_a_later_year_reads_as_the_last_one_and_its_trend_widens_the_row():
    def on(days):
        day = pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")
        return pd.DataFrame({"day": day, "year": day.year, "month": day.month})

    dataset = read_frame(on(np.arange(730)), np.arange(730.0)[:, None])
    inputs, _ = flat_features(dataset)
    codes = ColumnCodes(**{name: dataset.statistics[name] for name in ("cycles", "latest", "time", "fills")})
    head = keras.layers.Dense(1, use_bias=False)
    model = bl.BayesianModel(keras.Model(inputs, head(codes(inputs))), bl.likelihoods.Gaussian(0.5))
    head.set_weights([np.eye(head.kernel.shape[0], 1, -1)])  # It predicts the year.
    measure_costs(model, dataset, {})
    found = model.predict(frame_inputs(on(729 + np.array([365, 730])), dataset.schema), verbose=0)
    np.testing.assert_allclose(found["mean"], 2022, rtol=1e-6)
    np.testing.assert_allclose(found["epistemic_variance"][:, 0] ** 0.5, [1, 2], rtol=0.03)


def test_a_blank_leaves_a_rare_class_beside_common_ones_as_rare_as_it_was():
    kernel = [[2, -2, 0], [0, 0, 0.5], [0, 0, 0], [2, 0, -3], [0, 2, -3]]
    model, rows = linear_model("categorical", kernel, np.where(B > 2.4, 2, A < 0))
    whole = model.predict(rows(), verbose=0)["mean"][:, 2].mean()
    for blanks in {"a": None}, {"side": "new"}, {"a": None, "side": "new"}:
        found = model.predict(rows(**blanks), verbose=0)["mean"][:, 2].mean()
        assert 0.5 * whole < found < 1.5 * whole, blanks


def test_a_blank_softens_only_the_label_that_reads_it():
    model, rows = linear_model("bernoulli", [[3, 0], [0, 1], [0, 0], [-2, -4], [2, -4]], np.c_[A > 0, B > 2])
    whole, blank = (model.predict(x, verbose=0)["mean"] for x in (rows(), rows(a=None)))
    np.testing.assert_allclose(blank[:, 1], whole[:, 1], rtol=0.02)
    np.testing.assert_allclose(blank[C > 0, 0], whole[C > 0, 0].mean(), atol=0.04)


def test_a_trial_counts_each_row_by_its_weight():
    model, rows = linear_model("categorical", [[0, 1], [0, 0], [0, 0], [0, -3], [0, -3]], A > 1.5)
    chances = model.predict(rows(), verbose=0)["mean"].astype(float)
    # Each row stands twice, once with each label, and weighs that label's probability.
    both = ArrayRows(join_rows([rows()] * 2), np.repeat([0, 1], 600), np.float32(chances.T.ravel()))
    dataset = read_frame(FRAME, np.int32(A > 1.5), class_names="xy", time="twin")
    held = unweighted(Held(both, np.tile(chances, (2, 1))))
    assert held.rows.y.mean() == pytest.approx(chances[:, 1].mean(), rel=0.15)
    assert "spread 1.0" in measure_costs(model, dataset, {"later": Held(both, np.tile(chances, (2, 1)))})[0]


def test_a_date_of_birth_makes_no_trend():
    day = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(600), "D")
    frame = pd.DataFrame({"day": day, "born": pd.to_datetime((3000 * A).round(), unit="D")})
    dataset = read_frame(frame, np.int32(A > 0), class_names="xy")
    inputs, features = flat_features(dataset)
    head = keras.layers.Dense(2, use_bias=False)
    model = bl.BayesianModel(keras.Model(inputs, head(features)), "categorical")
    head.set_weights([3 * np.eye(head.kernel.shape[0], 2) * [0, 1]])  # It reads the date of birth alone.
    measure_costs(model, dataset, {})
    now, later = (
        frame_inputs(frame.assign(day=day[-1] + pd.Timedelta(days=n)), dataset.schema) for n in (0, 99)
    )
    np.testing.assert_allclose(model.predict(later)["mean"], model.predict(now)["mean"], atol=1e-3)


def test_a_drifting_rate_softens_later_rows_by_its_change_and_no_more():
    day = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(600), "D")
    dataset = read_frame(pd.DataFrame({"day": day}), np.int32(A > 1.5), class_names="xy")
    inputs, features = flat_features(dataset)
    head = keras.layers.Dense(2)
    model = bl.BayesianModel(keras.Model(inputs, head(features)), "categorical")
    head.set_weights([np.eye(head.kernel.shape[0], 2, 1) * 0.3, np.array([0, -2.6])])
    measure_costs(model, dataset, {})
    (codes,) = layers_of(model.network, ColumnCodes)
    assert codes.trend[0][0] == pytest.approx((np.pi / 8) ** 0.5 * 0.3 / codes.scale[0], rel=0.01)
