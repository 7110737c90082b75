"""A member for each task forgets nothing."""

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers.decisions import TaskEnsemble


def test_a_later_task_is_learned_and_changes_no_earlier_answer(digits, tmp_path):
    x, x_test, y, y_test = digits
    network = keras.Sequential(
        [
            keras.Input((64,)),
            bl.DenseBatchEnsemble(32, ensemble_size=2, activation="relu"),
            keras.layers.BatchNormalization(momentum=0.8),
            bl.DenseBatchEnsemble(2, ensemble_size=2),
        ]
    )
    ensemble = TaskEnsemble(network, bl.likelihoods.Categorical())

    def learn(task):
        rows = np.tile(np.flatnonzero(y // 2 == task), 10)
        optimizer = keras.optimizers.AdamW(0.03, weight_decay=0.1)
        return ensemble.learn(x[rows], y[rows] % 2, optimizer=optimizer, verbose=0)

    before = learn(0).predict(x_test, verbose=0)["mean"]
    with pytest.raises(ValueError, match="labels"):
        ensemble.learn(x, y, verbose=0)
    learn(1)
    with pytest.raises(ValueError, match="larger `ensemble_size`"):
        learn(2)
    network.save(tmp_path / "a.keras")
    ensemble = TaskEnsemble(keras.models.load_model(tmp_path / "a.keras"), "categorical", tasks=2)
    first, second = (ensemble.model(task).predict(x_test, verbose=0)["mean"] for task in range(2))
    np.testing.assert_array_equal(first, before)
    for task, mean in enumerate([first, second]):
        assert np.mean((mean.argmax(1) == y_test % 2)[y_test // 2 == task]) > 0.9


def test_plain_networks_are_refused():
    with pytest.raises(ValueError, match="BatchEnsemble"):
        TaskEnsemble(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), "gaussian")


def test_the_network_alone_holds_a_task_of_counts():
    network = keras.Sequential([keras.Input((1,)), bl.DenseBatchEnsemble(1, ensemble_size=2)])
    x = np.linspace(-1, 1, 32)[:, None]
    learned = bl.decisions.TaskEnsemble(network, "poisson").learn(x, np.full(32, 20), verbose=0)
    again = bl.decisions.TaskEnsemble(network, "poisson", tasks=1).model(0)
    np.testing.assert_allclose(again.predict(x)["mean"], learned.predict(x)["mean"], rtol=1e-5)


def test_each_task_has_its_own_units_and_noise_which_are_saved_with_the_network(tmp_path):
    network = keras.Sequential([keras.Input((1,)), bl.DenseBatchEnsemble(1, ensemble_size=2)])
    x, noise = np.random.default_rng(0).normal(size=(2, 128, 1))
    ensemble, units = TaskEnsemble(network, "gaussian"), [(1.7e9, 40), (0, -1e-3)]
    for origin, unit in units:
        y, optimizer = origin + unit * (x + 0.2 * noise), keras.optimizers.Adam(0.05)
        ensemble.learn(x, y, optimizer=optimizer, epochs=30, verbose=0)
    network.save(tmp_path / "a.keras")
    loaded = TaskEnsemble(keras.models.load_model(tmp_path / "a.keras"), "gaussian", tasks=2)
    for task, (origin, unit) in enumerate(units):
        found = loaded.model(task).predict(x, verbose=0)
        np.testing.assert_allclose((found["mean"] - origin) / unit, x, atol=0.2)
        np.testing.assert_allclose(found["variance"] ** 0.5, 0.2 * abs(unit), rtol=0.3)
