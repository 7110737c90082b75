"""The layers and the folds behind `auto`, against NumPy."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bayesian_layers as bl
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.training.families import limits_of, moves_for_total
from bayesian_layers.training.folds import Folds
from bayesian_layers.training.noise import fit_noise_shape
from bayesian_layers.training.out_of_fold import OutOfFold, fit_stage


@pytest.mark.parametrize("rows", [0, 2, 6, 7])
def test_members_take_near_equal_blocks_of_any_batch(rows):
    layer, x = (
        DenseMembers(2, "tanh", bias_initializer="random_normal", ensemble_size=3),
        np.random.rand(rows, 4),
    )
    found, owner = layer(x), np.arange(rows) * 3 // max(rows, 1)
    kernel, bias = layer.get_weights()
    np.testing.assert_allclose(
        found, np.tanh(np.einsum("ri,rio->ro", x, kernel[owner]) + bias[owner]), atol=1e-6
    )
    assert len({own.tobytes() for own in kernel}) == 3


def test_a_batched_ensemble_trains_and_predicts_as_a_list_of_its_members():
    x = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
    batched = bl.models.mlp((3,), 2, hidden_units=[4], method="ensemble", ensemble_size=2)
    members = [bl.models.mlp((3,), 2, hidden_units=[4]) for _ in range(2)]
    for index, member in enumerate(members):
        member.set_weights([values[index] for values in batched.get_weights()])
    draws = []
    for network in batched, members:
        model = bl.BayesianModel(network, "categorical")
        model.compile(keras.optimizers.SGD(0.5), jit_compile=network is batched)
        model.fit(x, x[:, 0] > 0, batch_size=8, shuffle=False, verbose=0)
        draws.append(model.predictive(x).draws)
    np.testing.assert_allclose(*draws, atol=1e-5)


@given(st.integers(5, 60), st.booleans())
def test_no_member_trains_on_what_it_holds_out(rows, shared):
    folds = Folds.of(np.arange(rows) % 3, 2, 5, np.random.default_rng(0), rows // 3 if shared else None)
    everything = np.sort(np.concatenate([folds.trained, folds.held], -1))
    assert (everything == np.arange(rows)).all()
    by_row = folds.by_row(folds.held)
    assert by_row.shape == ((rows // 3, 2, 5) if shared else (rows // 5 * 5, 2, 1))
    assert (by_row == folds.rows[:, None, None]).all()


def test_held_out_rows_recover_heavy_tails_and_discard_a_useless_noise():
    random, likelihood = np.random.default_rng(0), bl.likelihoods.Heteroscedastic()
    y = np.float32(2 * random.standard_t(6, (8000, 1)))
    outputs = np.float32(np.c_[0 * y, random.normal(size=8000)])[:, None]
    shape = fit_noise_shape(OutOfFold(outputs, y, np.ones(8000)), likelihood, heavy_tails=True)
    assert shape.slope < 0.1
    assert (shape.df, np.logaddexp(0, shape.shift[0])) == (pytest.approx(6, abs=1), pytest.approx(2, abs=0.1))


def test_a_scale_fitted_to_two_members_suits_all_ten():
    random, likelihood = np.random.default_rng(0), bl.likelihoods.Heteroscedastic()
    loc, y = 0.6 * random.normal(size=(8000, 10)), np.float32(random.normal(size=(8000, 1)))
    outputs, weight = np.float32(np.stack([loc, np.ones_like(loc)], -1)), np.ones(8000, "float32")
    stage = fit_stage(OutOfFold(outputs[:, :2], y, weight).under(likelihood), 10)
    whole = stage.adjust(OutOfFold(outputs, y, weight).under(likelihood).predictive)
    covered = np.abs(y - whole.mean) < stats.norm.ppf(0.95) * np.sqrt(whole.variance)
    assert covered.mean() == pytest.approx(0.9, abs=0.01)


def test_a_scale_from_few_rows_leaves_room_for_a_new_one():
    random, likelihood = np.random.default_rng(0), bl.likelihoods.Heteroscedastic()
    outputs, weight = np.tile(np.float32([0, np.log(np.e - 1)]), (19, 2, 1)), np.ones(19, np.float32)
    y = np.float32(random.permutation(np.arange(1, 20) / 10))[:, None]
    factor = fit_stage(OutOfFold(outputs, y, weight).under(likelihood), 2).factor
    assert 1.645 * factor**0.5 == pytest.approx(1.8, rel=0.01)  # The 18th of 19 errors covers 18 in 20.
    outputs, y, weight = outputs[:10], y[:10], weight[:10]
    factor = fit_stage(OutOfFold(outputs, y, weight).under(likelihood), 2).factor
    assert 1.645 * factor**0.5 == pytest.approx(y.max(), rel=0.01)


def test_a_mixture_of_amounts_with_a_refund_is_moved_to_their_total_and_keeps_its_zeros():
    y = np.float32(np.r_[-20, np.zeros(899), np.random.default_rng(0).lognormal(6, 1, 100)])[:, None]
    y = np.c_[y, np.random.default_rng(1).normal(size=1000)].astype("float32")
    mixture = bl.likelihoods.MixtureNormal(2).scaled_to(y)
    locations = mixture.standardised(np.array([[0, 0], [500, 1]])) - stats.norm.ppf([[0.25], [0.75]])
    outputs = np.float32(np.r_[locations.ravel(), np.zeros(4), np.log([0.9, 0.9, 0.1, 0.1])])
    rows = OutOfFold(np.tile(outputs, (1000, 1, 1)), y, np.ones(1000, np.float32))
    slopes, shifts = moves_for_total(mixture, rows)
    moved = rows._replace(outputs=rows.outputs * slopes + shifts).under(mixture).predictive
    np.testing.assert_allclose(moved.mean[0], [y[:, 0].mean(), 0.1], rtol=1e-4)
    assert float(moved.parameters.draws[0, 0, 0, 0]) == pytest.approx(0, abs=1e-3)


def test_a_mixtures_narrow_component_stays_on_its_rows():
    y = np.float32(np.r_[-20, np.full(899, 30), np.random.default_rng(0).lognormal(6, 1, 100)])[:, None]
    mixture = bl.likelihoods.MixtureNormal(2).scaled_to(y)
    locations = mixture.standardised(np.array([30, 500])) - stats.norm.ppf([0.25, 0.75])
    outputs = np.float32(np.r_[locations, -6, 2, np.log([0.9, 0.1])])
    rows = OutOfFold(np.tile(outputs, (1000, 2, 1)), y, np.ones(1000, np.float32))
    np.testing.assert_array_equal(moves_for_total(mixture, rows)[0], 1)
    lower, upper = fit_stage(rows.under(mixture), 10).adjust(rows.under(mixture).predictive).interval(0.5)
    assert lower[0, 0] < 30 < upper[0, 0]


def test_a_rare_class_keeps_its_share_in_all_and_far_from_the_data():
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 3))
    y = random.random(1500) < special.expit(x[:, 0] - 3.5)
    classifier = bl.estimators.BayesianClassifier(epochs=3, random_state=0).fit(x, y)
    classifier.detach(bl.calibration.Temperature)
    assert classifier.predict_proba(x)[:, 1].mean() == pytest.approx(y.mean(), rel=0.05)
    far = classifier.predict_proba(np.c_[x[:5, :2], np.full(5, -999)])[:, 1]
    assert (y.mean() / 2 < far).all() and (far < 2 * y.mean()).all()


def test_a_rating_ends_at_its_lowest_and_highest_grade_but_a_count_tails_off():
    assert limits_of(np.repeat(np.arange(1.0, 6), 40)[:, None]) == (1, 5)
    assert limits_of(np.repeat(np.arange(1.0, 6), [80, 60, 40, 15, 5])[:, None]) == (0, None)
