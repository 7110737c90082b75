import numpy as np
import pytest
from scipy import special

import bayesian_layers as bl


def rows(shares, count, seed):
    """Gaussian classes. The inputs are the exact logits under equal shares."""
    random, centres = np.random.default_rng(seed), 1.5 * np.eye(len(shares))
    y = random.choice(len(shares), count, p=shares)
    return np.float32((centres[y] + random.normal(size=(count, len(shares)))) @ centres), y


def nll(p, y):
    return -np.log(p[np.arange(len(y)), y]).mean()


def test_new_shares_are_found_through_a_miscalibrated_model(linear_model):
    model, shares = linear_model([2.5 * np.eye(4)], "categorical"), np.array([0.75, 0.2, 0.05, 0.0])
    skew, (known, labels), (x, y) = (
        np.float32([0.4, 0, 0, -0.4]),
        rows([0.25] * 4, 2000, 0),
        rows(shares, 2000, 1),
    )
    stage = bl.calibration.fit_label_shift(model, x + skew, reference=(known + skew, labels))
    np.testing.assert_allclose(stage.shares, shares, atol=0.04)
    plain, best = (nll(special.softmax(z, 1), y) for z in (x, x + np.log(shares + 1e-30)))
    assert nll(model.predict(x + skew)["mean"], y) < plain - 0.9 * (plain - best)


@pytest.mark.parametrize("known, new", [(60, 2000), (2000, 30), (500, 500)])
def test_without_a_shift_it_does_no_harm(known, new, linear_model):
    model, (x, y) = linear_model([np.eye(6)], "categorical"), rows([1 / 6] * 6, 4000, 0)
    for seed in range(1, 4):
        reference = rows([1 / 6] * 6, known, seed)
        bl.calibration.fit_label_shift(model, rows([1 / 6] * 6, new, 9 + seed)[0], reference=reference)
        assert nll(model.predict(x)["mean"], y) < 1.01 * nll(special.softmax(x, 1), y)


def test_each_label_has_its_own_shares(linear_model):
    def labels(shares, seed):
        parts = [rows([1 - share, share], 1500, seed + i) for i, share in enumerate(shares)]
        return np.stack([x[:, 1] - x[:, 0] for x, _ in parts], 1), np.stack([y for _, y in parts], 1)

    model, (x, _) = linear_model([np.eye(2)], "bernoulli"), labels([0.1, 0.5], 0)
    stage = bl.calibration.fit_label_shift(model, x, reference=labels([0.5, 0.5], 2))
    np.testing.assert_allclose(np.array(stage.shares)[:, 1], [0.1, 0.5], atol=0.04)
    np.testing.assert_allclose(model.predict(x)["mean"].mean(0), [0.1, 0.5], atol=0.04)


def test_a_regression_is_refused(linear_model, line):
    with pytest.raises(ValueError, match="for classes"):
        bl.calibration.fit_label_shift(
            linear_model([[[2.0]]], bl.likelihoods.Gaussian(1.0)), line[0], reference=line
        )
