"""`update` fits each stage again. The kinds that `test_update.py` leaves out are here."""

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers.evaluation.ood_stage import UncertaintyFlag


def rows(count, seed, centre=-3):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype("float32")
    return x + np.float32([0, 0, 0, centre]), (x[:, 0] > 0).astype(int)


@pytest.mark.parametrize("by_features", [True, False])
def test_a_flag_keeps_its_rate_on_the_rows_of_an_update(by_features):
    head = bl.RandomFeatureGaussianProcess(2, num_features=32, length_scale=3.0, seed=0)
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), head]), "categorical", samples=2)
    (x, y), new_x = rows(300, 0), rows(1000, 1, centre=3)[0]
    model.fit_posterior(x, y)
    bl.calibration.fit_label_shift(model, x, reference=(x, y))
    if by_features:
        bl.evaluation.NearestNeighbors(model, x).attach(rows(200, 2)[0], false_alarm_rate=0.1)
    else:
        model.attach(UncertaintyFlag(score="gp_variance", threshold=0.0, fitted_for=0.1))
    model.attach(bl.decisions.OpenSet.fit(model.predictive(x), false_alarm_rate=0.2, score="gp_variance"))
    assert model.predict(new_x)["is_ood"].mean() > 0.5
    kinds = list(map(type, model.stages))
    model.update(*rows(300, 3, centre=3), validation_data=rows(900, 4, centre=3))
    assert model.predict(new_x)["is_ood"].mean() == pytest.approx(0.1, abs=0.05)
    assert list(map(type, model.stages)) == kinds
