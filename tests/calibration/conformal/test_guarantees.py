"""Each guarantee, over many seeded splits."""

import math
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given as for_all
from hypothesis import strategies as st
from scipy import special, stats

import bayesian_layers as bl
from bayesian_layers import calibration
from bayesian_layers.calibration.conformal.quantile import conformal_quantile

ROWS, SPLITS = 2000, 40
RANDOM = np.random.default_rng(0)
LOGITS = np.float32(RANDOM.normal([1.5, 1, 0, -1], size=(ROWS, 4)))
LABELS = np.argmax(LOGITS + RANDOM.gumbel(size=LOGITS.shape), 1)
UNIT = bl.likelihoods.Gaussian


def over_splits(model, x, y, rows, **options):
    """Whether each target is covered, for each split's calibration rows: `[splits, *y.shape]`."""
    everything, random, covered = model.predictive(x, batch_size=ROWS), np.random.default_rng(1), []
    for _ in range(SPLITS):
        held = random.choice(len(y), rows)  # With replacement, so that all of y is the population.
        stage = calibration.fit_conformal(model, x[held], y[held], level=0.8, **options)
        covered.append(holds(stage.outputs_for(everything, tf.constant(x, tf.float32)), y))
    return np.array(covered)


def holds(region, y):
    if "prediction_set" in region:
        return np.take_along_axis(np.asarray(region["prediction_set"]), y[..., None], -1)[..., 0]
    lower, upper = (np.reshape(region[side], y.shape) for side in ("lower", "upper"))
    return (lower <= y) & (y <= upper)


def assert_level(covered, at_most, level=0.8):
    shares = covered.reshape(len(covered), -1).mean(1)
    error = 2.5 * shares.std() / math.sqrt(len(shares))
    assert error < 0.04 and level - error < shares.mean() < at_most + error


@for_all(st.lists(st.integers(0, 5), min_size=1, max_size=25), st.floats(0.05, 0.95))
def test_whichever_row_is_new_the_others_bound_holds_often_enough(scores, level):
    """The guarantee itself, exactly, with ties."""
    scores = np.float64(scores)
    held = [score <= conformal_quantile(np.delete(scores, row), level) for row, score in enumerate(scores)]
    assert np.mean(held) >= level - 1e-6


@pytest.mark.parametrize(("score", "seed"), [("aps", 0), ("aps", None), ("raps", 3)])
def test_adaptive_sets_cover(given, score, seed):
    assert_level(over_splits(given("categorical", 4), LOGITS, LABELS, 49, score=score, seed=seed), 0.82)


@pytest.mark.parametrize(("score", "penalty"), [("aps", 0), ("raps", 0.01)])
def test_without_a_seed_the_bound_is_a_quantile_of_the_summed_probabilities(given, score, penalty):
    probabilities = special.softmax(np.float64(LOGITS[:99]), 1)
    as_likely = probabilities >= probabilities[range(99), LABELS[:99]][:, None]
    scores = (probabilities * as_likely).sum(1) + penalty * np.maximum(as_likely.sum(1) - 2, 0)
    stage = calibration.fit_conformal(
        given("categorical", 4), LOGITS[:99], LABELS[:99], score=score, seed=None
    )
    assert stage.bounds[0] == pytest.approx(np.sort(scores)[89], rel=1e-5)


@pytest.mark.filterwarnings("ignore:Each class needs")
def test_by_class_a_rare_class_is_covered_where_the_average_misses_it(given):
    model = given("categorical", 4)
    calibration.fit_conformal(model, LOGITS, LABELS, level=0.8)
    assert holds(model.predict(LOGITS), LABELS)[LABELS == 3].mean() < 0.4
    covered = over_splits(model, LOGITS, LABELS, 500, by="class")
    assert len(model.stages) == 1
    for label, at_most in enumerate([0.81, 0.81, 0.82, 0.85]):
        assert_level(covered[:, label == LABELS], at_most)


@pytest.mark.filterwarnings("ignore:Each group needs")
def test_by_group_each_is_covered_though_its_noise_differs_and_one_is_tiny(given):
    group = RANDOM.choice([7, 2, 5], ROWS, p=[0.6, 0.37, 0.03])
    x, y = np.c_[np.zeros(ROWS), group], RANDOM.normal(0, group**2)
    covered = over_splits(given(UNIT(1.0), 1, extra=1), x, y, 100, by=1)
    for name, at_most in (7, 0.82), (2, 0.83), (5, 1):
        assert_level(covered[:, group == name], at_most)


def test_a_tiny_or_unseen_group_gets_the_whole_range_and_a_warning(given):
    model = given("gamma", 2, extra=1)
    frame = pd.DataFrame({"size": 0.0, "spread": 0.0, "site": [1] * 30 + [2] * 3})
    model.compile()
    model.fit(frame, np.ones(33), verbose=0)
    with pytest.warns(UserWarning, match=r"at least 9 rows.*\{2.0: 3.0\}"):
        calibration.fit_conformal(model, frame, RANDOM.gamma(2, size=33), by="site")
    with pytest.warns(UserWarning, match=r"groups \[4.0\]"):
        found = model.predict(frame[:3].assign(site=[1, 2, 4]))
    assert np.isfinite(found["upper"][0]) and (found["upper"][1:] == np.inf).all()
    assert (found["lower"][1:] == 0).all()


def test_a_horizon_is_covered_at_once_or_step_by_step(given):
    model, x, y = given(UNIT(1.0), 3), np.zeros((ROWS, 3)), RANDOM.normal(0, [1, 2, 4], (ROWS, 3))
    assert_level(over_splits(model, x, y, 49).all(-1), 0.82)
    for step in over_splits(model, x, y, 49, by="target").transpose(2, 0, 1):
        assert_level(step, 0.82)


def test_several_heads_are_covered_at_once():
    x = keras.Input((4,))
    model = bl.BayesianModel(
        keras.Model(x, {"a": x * 1, "b": x[:, :1]}), {"a": "categorical", "b": UNIT(1.0)}
    )
    y = {"a": LABELS, "b": RANDOM.normal(LOGITS[:, 0])}
    calibration.fit_conformal(model, LOGITS, y, level=0.8, output=["a", "b"])
    found = model.predict(LOGITS)
    each = [holds({key[2:]: found[key] for key in found if key[0] == name}, y[name]) for name in y]
    assert np.mean(each, 1) == pytest.approx([0.9, 0.9], abs=0.002)
    assert 0.8 <= np.all(each, 0).mean() < 0.83


@pytest.mark.parametrize("score", ["deviation", "quantile"])
def test_bounds_on_counts_are_whole_numbers_from_zero_that_cover(given, score):
    x = LOGITS[:400, 2:3]
    y, model = stats.nbinom(1, 1 / (1 + np.exp(x[:, 0]))).rvs(random_state=0), given("poisson", 1)
    calibration.fit_conformal(model, x, y, score=score, batch_size=400)
    found = model.predict(x)
    bounds = np.r_[found["lower"], found["upper"]]
    assert bounds.min() == 0 and (bounds == bounds.round()).all()
    assert 0.9 <= holds(found, y).mean() < 0.97


def test_quantile_intervals_cover_and_keep_their_skew(given):
    x, y = np.zeros((ROWS, 2)), RANDOM.lognormal(size=ROWS)
    model = given("log-normal", 2)
    calibration.fit_conformal(model, x[:1000], y[:1000], score="quantile", level=0.8, batch_size=1000)
    found = model.predict(x[1000:])
    assert holds(found, y[1000:]).mean() == pytest.approx(0.8, abs=0.04)
    assert 0 < found["lower"][0] < 0.5 and found["upper"][0] - 1 > 1.5 * (1 - found["lower"][0])


def test_tied_ratings_are_not_lost_to_rounding(given):
    model, y = given(UNIT(0.7), 1), np.repeat(np.arange(5), 20)
    for mean in np.linspace(0.1, 3.9, 20):
        x = np.full((100, 1), mean)
        assert holds(calibration.fit_conformal(model, x, y).outputs(model.predictive(x)), y).mean() >= 0.9


def test_weights_restore_coverage_under_covariate_shift(given):
    """The noise is large where new rows are common."""
    noisy = RANDOM.random(ROWS) < 0.2
    x, y, ratio = np.zeros((ROWS, 1)), RANDOM.normal(0, 1 + 4 * noisy), np.where(noisy, 0.8 / 0.2, 0.2 / 0.8)
    model, covered = given(UNIT(1.0), 1), []
    at_zero = model.predictive(x[:1])
    for _ in range(SPLITS):
        held = RANDOM.choice(ROWS, 200)
        stage = calibration.fit_conformal(model, x[held], y[held], level=0.8, sample_weight=ratio[held])
        covered.append([np.average(abs(y) <= float(stage.outputs(at_zero)["upper"][0, 0]), weights=ratio)])
    assert_level(np.array(covered), 0.83)
    assert (
        np.average(abs(y) <= calibration.fit_conformal(model, x, y, level=0.8).deviations, weights=ratio)
        < 0.5
    )


@pytest.mark.parametrize("drift", ["growing", "shrinking", "jumping"])
def test_adaptive_bounds_hold_their_level_under_any_drift_and_resume_from_a_file(given, drift, tmp_path):
    time, model, x = np.linspace(0, 1, ROWS), given(UNIT(1.0), 1), np.zeros((ROWS, 1))
    scale = {"growing": 1 + 9 * time, "shrinking": 1 - 0.9 * time, "jumping": 1 + 5 * (time % 0.4 > 0.2)}
    y = RANDOM.normal(0, scale[drift])
    calibration.fit_conformal(model, x[:200], RANDOM.normal(size=200), adapt=0.02)
    assert abs(holds(model.predict(x), y).mean() - 0.9) > 0.05
    first = calibration.update_conformal(model, x[:1500], y[:1500])
    model.save(tmp_path / "a.keras")
    loaded = keras.models.load_model(tmp_path / "a.keras")
    next_is_held = holds(loaded.predict(x[:1]), y[1500:1501])[0]
    rest, again = (calibration.update_conformal(one, x[1500:], y[1500:]) for one in (model, loaded))
    assert (rest == again).all() and rest[0] == next_is_held
    assert abs(np.r_[first, rest].mean() - 0.9) < 1.02 / (ROWS * 0.02)


def test_the_share_of_missed_labels_is_bounded(given):
    logits = np.float32(RANDOM.normal(-1, 1.5, (ROWS, 1)) + RANDOM.normal(size=(ROWS, 12)))
    truth = RANDOM.random(logits.shape) < special.expit(logits)
    model, found = given("bernoulli", 12), []
    everything, has_any = model.predictive(logits, batch_size=ROWS), truth.any(1)
    for _ in range(SPLITS):
        held = RANDOM.choice(ROWS, 50)
        stage = calibration.fit_miss_rate(model, logits[held], truth[held], rate=0.2)
        selected = stage.outputs(everything)["selected"].numpy()
        found.append((selected & truth).sum(1)[has_any] / truth.sum(1)[has_any])
    assert_level(np.array(found), 0.83)


def test_the_error_rate_of_the_answers_is_bounded_with_the_stated_probability(given):
    """Without `level` it is exceeded in about half of the splits."""
    logits = 3 * LOGITS
    labels = np.argmax(logits + RANDOM.gumbel(size=logits.shape), 1)
    everything, wrong = (
        given("categorical", 4).predictive(logits, batch_size=ROWS),
        logits.argmax(1) != labels,
    )
    rates = []
    for _ in range(SPLITS):
        held = RANDOM.choice(ROWS, 1000)
        rules = [
            bl.decisions.Deferral.fit(everything[held], labels[held], error_rate=0.1, level=q)
            for q in (0.9, None)
        ]
        rates.append([wrong[rule.outputs(everything)["accept"].numpy()].mean() for rule in rules])
    bounded, plain = np.mean(np.array(rates) > 0.1, 0)
    assert bounded <= 0.1 < 0.3 < plain and np.mean(rates, 0)[0] > 0.05


def test_random_sets_by_named_group_depend_on_the_row_alone_saved_served_and_under_xla(tmp_path):
    inputs = {"logits": keras.Input((4,)), "site": keras.Input((), dtype="int32")}
    network = keras.Model(inputs, inputs["logits"] + keras.ops.cast(inputs["site"], "float32")[:, None])
    model, x = (
        bl.BayesianModel(network, "categorical"),
        {"logits": LOGITS[:300], "site": np.int32(np.arange(300) % 2)},
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        calibration.fit_conformal(model, x, LABELS[:300], score="aps", by="site")
        expected = model.predict(x)["prediction_set"]
    backwards = {name: values[::-1] for name, values in x.items()}
    model.save(tmp_path / "a.keras")
    loaded = keras.models.load_model(tmp_path / "a.keras")
    loaded.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](**backwards)
    loaded.compile(jit_compile=True)
    for found in served, loaded.predict(backwards, batch_size=100):
        np.testing.assert_array_equal(found["prediction_set"][::-1], expected)
    calibration.fit_conformal(model, x, LABELS[:300], score="aps", by="site", seed=1)
    assert (model.predict(x)["prediction_set"] != expected).any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score": "aps"}, "'deviation', 'quantile'"),
        ({"by": "class"}, "is for classes"),
        ({"by": "region"}, "holds each row's group"),
        ({"by": 0}, "at most 1000 groups"),
        ({"adapt": -1}, "`adapt`"),
        ({"adapt": 0.1, "sample_weight": np.arange(ROWS)}, "either `adapt` or weights"),
        ({"sample_weight": np.zeros(ROWS)}, "at least 9 rows"),
    ],
)
def test_misuse_is_named_and_attaches_nothing(given, options, words):
    model = given(UNIT(1.0), 1)
    with pytest.raises(ValueError, match=words):
        calibration.fit_conformal(model, LOGITS[:, :1], LOGITS[:, 1], **options)
    assert not model.stages
