"""Generators are read once or kept, N is the number of rows, and a stray call teaches the model nothing."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._inputs import sources

X = np.random.default_rng(0).normal(size=(320, 4)).astype("float32")
Y = np.arange(320) % 3


def generator(y=Y):
    return ((X[start : start + 32], y[start : start + 32]) for start in range(0, 320, 32))


def endless():
    return (batch for batch in itertools.cycle(generator()))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return X[32 * index : 32 * index + 32], Y[32 * index : 32 * index + 32]


@pytest.fixture(scope="module")
def gp_model():
    head = bl.RandomFeatureGaussianProcess(3, num_features=8, seed=0)
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), head]), "categorical", samples=2)
    model.compile(keras.optimizers.SGD(0.0))
    bl.set_num_examples(model, 320)
    return model


def rows_in_posterior(model):
    """The precision is I + Σ φᵀφ, whatever the weights, so its trace counts the rows."""
    head = model.network.layers[-1]
    each = np.square(head.random_features.features(tf.constant(X))).sum()
    return (np.trace(head.precision.numpy()) - 8) / each * 320


@pytest.mark.parametrize("epochs", [1, 2])
def test_fit_on_a_generator_trains_on_every_row_and_gives_them_all_to_a_gp_head(gp_model, epochs):
    before = int(gp_model.optimizer.iterations)
    gp_model.fit(generator(), epochs=epochs, validation_data=generator(), verbose=0)
    assert int(gp_model.optimizer.iterations) - before == 10 * epochs
    assert rows_in_posterior(gp_model) == pytest.approx(320, rel=1e-4)


def test_a_generator_that_training_uses_up_is_refused_and_an_endless_one_gives_n_rows(gp_model):
    with pytest.raises(ValueError, match="posterior_data"):
        gp_model.fit(generator(), steps_per_epoch=10, verbose=0)
    with pytest.raises(ValueError, match=r"is missing|is stale"):
        gp_model.predict(X)
    gp_model.fit(generator(), steps_per_epoch=10, posterior_data=generator(), verbose=0)
    assert rows_in_posterior(gp_model) == pytest.approx(320, rel=1e-4)
    gp_model.fit(endless(), steps_per_epoch=3, verbose=0)
    assert rows_in_posterior(gp_model) == pytest.approx(320, rel=1e-4)


def test_a_generator_too_long_to_keep(gp_model, monkeypatch):
    monkeypatch.setattr(sources, "MAX_KEPT_BATCHES", 25)
    gp_model.fit_posterior(endless())
    assert rows_in_posterior(gp_model) == pytest.approx(320, rel=1e-4)
    with pytest.raises(ValueError, match="too long to keep"):
        gp_model.fit(endless(), verbose=0)


@pytest.mark.parametrize("n", [100, 320])
def test_the_pass_and_an_update_read_all_of_a_generator_whatever_n_is(gp_model, n):
    bl.set_num_examples(gp_model, n)
    gp_model.fit_posterior(generator())
    assert rows_in_posterior(gp_model) == pytest.approx(320, rel=1e-4)
    bl.gp.update_posterior(gp_model, generator())
    assert rows_in_posterior(gp_model) == pytest.approx(640, rel=1e-4)


def test_fit_posterior_counts_a_generator_and_keeps_an_n_that_is_known():
    head = bl.RandomFeatureGaussianProcess(3, num_features=8)
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), head]), "categorical")
    model.fit_posterior(generator())
    assert head.known_examples.numpy() == 320
    model.fit_posterior(np.tile(X, (2, 1)))
    assert head.known_examples.numpy() == 320


def test_the_noise_is_set_from_a_generator_and_from_weighted_rows():
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    y = np.random.default_rng(1).normal(scale=0.1, size=320).astype("float32")
    weight = np.tile([0.0, 1.0, 0.0, 3.0], 80)
    for data, weights in ((generator(y),), np.ones(320)), ((X, np.where(weight > 0, y, 50)), weight):
        model = bl.BayesianModel(network, "gaussian")
        model.fit_posterior(*data, sample_weight=weights if len(data) > 1 else None)
        expected = np.average(y**2, weights=weights) ** 0.5
        assert float(model.likelihood.scale[0]) == pytest.approx(expected, rel=1e-4)


def test_each_member_of_an_ensemble_trains_on_all_of_a_generator():
    model = bl.BayesianModel([keras.Sequential([keras.layers.Dense(3)]) for _ in range(2)], "categorical")
    model.compile()
    model.fit(generator(), verbose=0)
    assert model.optimizer.iterations == 10


def test_a_generator_is_evaluated_and_predicted_whole(gp_model):
    gp_model.fit_posterior(X, Y)
    assert gp_model.evaluate(generator(), verbose=0) == pytest.approx(gp_model.evaluate(X, Y, verbose=0))
    np.testing.assert_allclose(gp_model.predict(generator())["mean"], gp_model.predict(X)["mean"], atol=1e-6)


@pytest.fixture(scope="module")
def plain_network():
    network = keras.Sequential([keras.Input((4,)), bl.DenseFlipout(2), bl.DenseFlipout(3)])
    network.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return network


@pytest.mark.parametrize(
    ("data", "steps"),
    [
        (lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(32), 3),
        (lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(50), 3),
        (Batches, 3),
        (generator, None),
    ],
)
def test_plain_fit_finds_n(plain_network, data, steps):
    found = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: found.append(plain_network.layers[1].known_examples.numpy())
    )
    plain_network.layers[1].known_examples.assign(0)
    plain_network.fit(data(), steps_per_epoch=steps, epochs=4, shuffle=False, callbacks=[note], verbose=0)
    assert found == [320] * 4


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = bl.DenseFlipout(3)

    def call(self, x):
        return self.head(x)


def exported_spec(model, path):
    model.export(path)
    return tf.saved_model.load(path).signatures["serving_default"].structured_input_signature[1]["inputs"]


@pytest.mark.filterwarnings("ignore:.*build")
@pytest.mark.parametrize("trained", [False, True])
def test_stray_calls_leave_a_subclassed_models_signature_alone(tmp_path, trained):
    model = bl.BayesianModel(Subclassed(), "categorical", samples=2)
    if trained:
        model.compile()
        model.fit(X, Y, verbose=0)
        model.predict(np.ones((2, 4), "int64"))
        model.predict(np.ones((2, 5, 4)))
    with pytest.raises(ValueError):
        model.predict(X[0])
    model.predict([[1, 2, 3, 4]])
    with pytest.raises(ValueError):
        model.predict(X[:, :3])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert exported_spec(loaded, tmp_path / "1") == tf.TensorSpec([None, 4], tf.float32, "inputs")


def test_each_predict_callback_begins_before_its_batch_is_run():
    events = []

    class Noted(keras.layers.Layer):
        def call(self, x):
            return x + tf.reshape(tf.numpy_function(note, [], tf.float32), [])

    class Begin(keras.callbacks.Callback):
        def on_predict_batch_begin(self, batch, logs=None):
            events.append(batch)

    def note():
        events.append("run")
        return np.float32(0)

    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), Noted()]), "categorical")
    model.predict(X[:1])
    events.clear()
    model.predict(X, batch_size=160, callbacks=[Begin()])
    assert events == [0, "run", 1, "run"]


def test_the_kept_batches_of_a_generator_that_reuses_its_arrays():
    def refilled():
        x, y = X[:32].copy(), Y[:32].copy()
        for x[:], y[:] in generator():
            yield x, y

    keras.utils.set_random_seed(0)
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]), "categorical")
    model.compile()
    logs = model.fit(X, Y, validation_data=refilled(), verbose=0).history
    assert logs["val_nll"][0] == pytest.approx(-np.mean(model.predictive(X).log_prob(Y)), rel=1e-5)
