"""Stock Keras: a compiled network, a loss, a loop or a step of the user's own, and a bare call."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(64, 4)).astype("float32")
CLASSES, Y = X[:, :3].argmax(1), X[:, :1] + 0.1 * RANDOM.normal(size=(64, 1)).astype("float32")
YES = (X[:, :2] > 0).astype("float32")
Dense, losses = keras.layers.Dense, keras.losses


def sequential(*layers, loss=None, shape=(4,)):
    network = keras.Sequential([keras.Input(shape), *layers])
    if loss is not None:
        network.compile("adam", loss)
    return network


@pytest.mark.parametrize(
    ("layers", "loss", "kind", "mean"),
    [
        (lambda: [Dense(3, "softmax")], "sparse_categorical_crossentropy", "Categorical", None),
        (
            lambda: [Dense(3), keras.layers.Softmax()],
            losses.CategoricalFocalCrossentropy(),
            "Categorical",
            None,
        ),
        (lambda: [Dense(3)], losses.SparseCategoricalCrossentropy(True), "Categorical", tf.nn.softmax),
        (lambda: [Dense(2, "sigmoid"), keras.layers.Reshape((2,))], "binary_crossentropy", "Bernoulli", None),
        (lambda: [Dense(2)], losses.BinaryCrossentropy(True), "Bernoulli", tf.sigmoid),
        (lambda: [Dense(1, "sigmoid")], "mse", "Gaussian", None),
        (lambda: [Dense(1, "softplus")], "poisson", "Poisson", None),
    ],
)
def test_a_compiled_network_is_wrapped_as_it_is(layers, loss, kind, mean, tmp_path):
    network = sequential(*layers(), loss=loss)
    config, expected = network.get_config(), (mean or tf.identity)(network(X))
    model = bl.BayesianModel(network)
    assert type(model.likelihood).__name__ == kind
    if kind == "Gaussian":
        with pytest.raises(ValueError, match="fit_posterior"):
            model.export(tmp_path / "1")
        model.fit_posterior(X, Y)
        assert model.predict(X)["variance"] == pytest.approx(np.mean((expected - Y) ** 2), rel=1e-4)
    model.save(tmp_path / "model.keras")
    for one in model, keras.models.load_model(tmp_path / "model.keras"):
        np.testing.assert_allclose(one.predict(X)["mean"], expected, atol=1e-5)
    assert network.get_config() == config


def test_several_outputs_take_their_likelihoods_from_their_losses():
    inputs = keras.Input((4,))
    network = keras.Model(inputs, {"kind": Dense(3, "softmax")(inputs), "yes": Dense(2, "sigmoid")(inputs)})
    network.compile("adam", {"kind": "sparse_categorical_crossentropy", "yes": "binary_crossentropy"})
    answer = bl.BayesianModel(network).predict(X)
    for name, expected in network(X).items():
        np.testing.assert_allclose(answer[f"{name}_mean"], expected, atol=1e-5)


def test_a_wrapped_network_evaluates_and_trains_with_its_own_settings():
    network = sequential(Dense(3, "softmax"))
    network.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model = bl.BayesianModel(network)
    before = network.evaluate(X, CLASSES, verbose=0)
    assert model.evaluate(X, CLASSES, verbose=0) == pytest.approx(before, rel=1e-5)
    model.fit(X, CLASSES, epochs=3, verbose=0)
    assert network.evaluate(X, CLASSES, verbose=0)[0] < 0.7 * before[0]
    assert network.optimizer.iterations == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bl.BayesianModel(sequential(Dense(3))), "Expected a `likelihood`"),
        (lambda: bl.BayesianModel(sequential(Dense(3), loss="hinge")), "Name the likelihood"),
        (lambda: bl.BayesianModel(sequential(Dense(3), loss="categorical_crossentropy")), "from_logits"),
        (lambda: bl.BayesianModel(sequential(Dense(3, "sigmoid")), "categorical"), "cannot take"),
        (lambda: bl.BayesianModel(sequential(Dense(3, "softmax")), "bernoulli"), "cannot take"),
        (
            lambda: bl.BayesianModel(sequential(Dense(2)), "heteroscedastic").compile("sgd", "huber"),
            "untrained",
        ),
        (lambda: bl.BayesianModel(sequential(Dense(1)), "gaussian").compile("sgd", "hinge"), "suits"),
        (
            lambda: bl.BayesianModel(sequential(keras.layers.GaussianNoise(1.0)), "bernoulli", samples=9),
            "convert",
        ),
        (lambda: bl.DenseFlipout(1, prior=tfd.Normal(tf.Variable(0.0), 1.0)), "EmpiricalBayes"),
    ],
)
def test_what_cannot_be_understood_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make().predict(X)


def own_loss(y, logits):
    return losses.sparse_categorical_crossentropy(y, logits, from_logits=True) ** 2


@pytest.mark.parametrize(
    ("likelihood", "last", "loss", "y", "reference"),
    [
        (
            "categorical",
            None,
            "sparse_categorical_crossentropy",
            CLASSES,
            losses.SparseCategoricalCrossentropy(True),
        ),
        (
            "categorical",
            None,
            losses.CategoricalFocalCrossentropy(),
            np.eye(3)[CLASSES],
            losses.CategoricalFocalCrossentropy(from_logits=True),
        ),
        (
            "categorical",
            "softmax",
            losses.CategoricalCrossentropy(True, 0.2),
            np.eye(3)[CLASSES],
            losses.CategoricalCrossentropy(False, 0.2),
        ),
        ("categorical", None, own_loss, CLASSES, own_loss),
        (
            "bernoulli",
            None,
            losses.BinaryFocalCrossentropy(),
            YES[:, :1],
            losses.BinaryFocalCrossentropy(from_logits=True),
        ),
        (bl.likelihoods.Gaussian(target_scale=1.0), None, losses.Huber(0.3), Y, losses.Huber(0.3)),
    ],
    ids=["own", "focal", "smoothing", "custom", "binary focal", "huber"],
)
def test_a_loss_trains_as_it_does_in_keras(likelihood, last, loss, y, reference):
    units = 3 if likelihood == "categorical" else 1
    network, twin = (sequential(Dense(units, last)) for _ in range(2))
    twin.set_weights(network.get_weights())
    model = bl.BayesianModel(network, likelihood)
    found = []
    for one, its_loss in (model, loss), (twin, reference):
        one.compile(keras.optimizers.SGD(0.3), its_loss)
        options = {"sample_weight": 1.0 + np.arange(64) % 3, "shuffle": False, "verbose": 0}
        found.append(one.fit(X, y, **options).history["loss"])
    assert found[0] == pytest.approx(found[1], rel=1e-4)
    np.testing.assert_allclose(network.get_weights()[0], twin.get_weights()[0], atol=1e-5)
    if isinstance(loss, losses.Huber):
        assert model.predict(X)["variance"] == pytest.approx(
            np.average((network(X) - Y) ** 2, 0, options["sample_weight"])[0], rel=1e-4
        )


def test_a_loss_is_saved_beside_the_kl_and_a_gpus_choice_of_xla_is_not(tmp_path, monkeypatch):
    model = bl.BayesianModel(sequential(bl.DenseRank1(3)), "categorical")
    with monkeypatch.context() as patch:
        patch.setattr(
            tf.config, "list_physical_devices", lambda *_: [tf.config.PhysicalDevice("GPU:0", "GPU")]
        )
        model.compile("adam", losses.CategoricalFocalCrossentropy(gamma=3.0))
    bl.set_num_examples(model, 64)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert model.jit_compile and not loaded.jit_compile
    right = np.take_along_axis(loaded.predictive(X).draws.numpy(), CLASSES[:, None, None], 2)
    logs = loaded.evaluate(X, CLASSES, verbose=0, return_dict=True)
    assert logs["loss"] == pytest.approx(
        np.mean(-0.25 * (1 - right) ** 3 * np.log(right)) + logs["kl"], rel=1e-4
    )


class OwnStep(bl.BayesianModel):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            outputs = self(x, training=True)
            loss = self.compute_loss(x, y, outputs)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self.compute_metrics(x, y, outputs)


def test_a_step_of_ones_own_trains_as_the_models_does():
    found = []
    for kind in bl.BayesianModel, OwnStep:
        keras.utils.set_random_seed(0)
        layers = (
            bl.DenseRank1(8, activity_regularizer="l2"),
            keras.layers.BatchNormalization(),
            bl.DenseRank1(1),
        )
        model = kind(sequential(*layers), "gaussian")
        model.compile(keras.optimizers.SGD(0.01), metrics=["mae"])
        found.append(model.fit(X, 90 + Y, epochs=2, shuffle=False, verbose=0).history)
    assert found[0].keys() == found[1].keys()
    for name in found[0]:
        assert found[1][name] == pytest.approx(found[0][name], rel=1e-4)


class OwnNetwork(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.tracker = bl.DenseFlipout(3), keras.metrics.Mean("loss")

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, x):
        return self.head(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss(data[1], self(data[0], training=True)) + sum(self.losses)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": self.tracker(loss)}


def test_a_networks_own_step_finds_n_and_is_never_passed_over():
    network = OwnNetwork()
    network.compile("adam", losses.SparseCategoricalCrossentropy(from_logits=True))
    network.fit(tf.data.Dataset.from_tensor_slices((X, CLASSES)).batch(10), verbose=0)
    assert network.head.known_examples == 64
    model = bl.BayesianModel(network)
    assert model.predict(X)["mutual_information"].min() > 0
    with pytest.raises(ValueError, match="its own `train_step`"):
        model.fit(X, CLASSES)


@pytest.mark.parametrize("name", ["predict_step", "compute_loss", "test_step", "compute_metrics"])
def test_nothing_else_that_is_overridden_is_passed_over(name):
    inputs = keras.Input((4,))
    kind = type("Own", (keras.Model,), {name: lambda *args, **kwargs: None})
    model = bl.BayesianModel(kind(inputs, Dense(3)(inputs)), "categorical")
    model.compile()
    with pytest.raises(ValueError, match=f"its own `{name}`"):
        model.predict(X)
        model.fit(X, CLASSES)


@pytest.mark.parametrize("training", [True, None])
def test_a_loop_of_ones_own_needs_n(training):
    network = sequential(bl.DenseFlipout(1))

    def kl():
        with tf.GradientTape():
            network(X, training=training)
            return sum(network.losses)

    with pytest.raises(ValueError, match="set_num_examples"):
        kl()
    bl.set_num_examples(network, 64)
    assert kl().numpy() == pytest.approx(network.layers[0].kl().numpy() / 64)


def test_a_stock_fit_on_endless_data_needs_n():
    endless = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).repeat()
    with pytest.raises(ValueError, match="set_num_examples"):
        sequential(bl.DenseFlipout(1), loss="mse").fit(endless, steps_per_epoch=100, verbose=0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_validation_uses_the_kls_full_weight(wrapped):
    network = sequential(bl.DenseFlipout(3))
    model = bl.BayesianModel(network, "categorical") if wrapped else network
    model.compile(keras.optimizers.SGD(0.0), losses.SparseCategoricalCrossentropy(from_logits=True))
    bl.set_stochastic(model, False)
    options = {"validation_data": (X, CLASSES), "callbacks": [bl.KLAnnealing(epochs=4)], "verbose": 0}
    history = model.fit(X, CLASSES, epochs=3, **options).history
    assert history["kl_weight"] == [0.25, 0.5, 0.75]
    assert np.diff(history["loss"]).min() > 0.01
    assert history["val_loss"] == pytest.approx([model.evaluate(X, CLASSES, verbose=0)] * 3)


def test_keras_own_export_refuses_a_single_draw(tmp_path):
    for layer in bl.DenseBatchEnsemble(3), bl.MCDropout(), bl.DenseFlipout(3):
        network = sequential(layer)
        with pytest.raises(ValueError, match=r"bl\.BayesianModel\(network\)\.export"):
            network.export(str(tmp_path / "1"), verbose=False)
    assert not (tmp_path / "1" / "saved_model.pb").exists()
    bl.set_stochastic(network, False)
    network.export(str(tmp_path / "1"), verbose=False)
    served = tf.saved_model.load(tmp_path / "1")
    np.testing.assert_allclose(served.serve(X), network(X), atol=1e-6)


def from_blocks(method):
    return lambda: bl.models.convert(sequential(Dense(5), Dense(2)), method, factor_spread=0.5).network


@pytest.mark.parametrize(
    "make",
    [
        lambda: sequential(
            bl.DenseBatchEnsemble(4), *[bl.DenseBatchEnsemble(4)] * 2, bl.DenseBatchEnsemble(2)
        ),
        lambda: sequential(
            keras.layers.Reshape((2, 2)),
            keras.layers.RNN(bl.GRUCellBatchEnsemble(3)),
            bl.DenseBatchEnsemble(2),
        ),
        lambda: bl.DeepEnsemble([sequential(Dense(2)) for _ in range(4)]),
        from_blocks("lora-ensemble"),
    ],
    ids=["a shared layer", "a cell", "deep", "lora"],
)
def test_bare_calls_meet_every_member_and_so_does_a_tiled_batch(make):
    network = make()
    members = bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0)).predictive(X[:3]).draws.numpy()

    def member_of(outputs, row):
        gaps = np.abs(members[row] - outputs).max(-1)
        assert gaps.min() < 1e-5
        return gaps.argmin()

    call = tf.function(network)
    assert {member_of(call(X[:1])[0], 0) for _ in range(40)} == {0, 1, 2, 3}
    for _ in range(3):
        tiled = network(np.tile(X[:3], (4, 1))).numpy().reshape(4, 3, -1)
        assert all({member_of(block[row], row) for block in tiled} == {0, 1, 2, 3} for row in range(3))


def test_stock_dropout_gives_the_draws_where_several_are_asked_for(tmp_path):
    network = sequential(Dense(16, "relu"), keras.layers.Dropout(0.3), Dense(3))
    converted = bl.BayesianModel(bl.models.convert(network, "mc-dropout").network, "categorical", samples=50)
    expected, plain = converted.predict(X), bl.BayesianModel(network, "categorical")
    model = bl.BayesianModel(network, "categorical", samples=50)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for found in model.predict(X, batch_size=7), loaded.predict(X), plain.predict(X, samples=50):
        np.testing.assert_allclose(found["epistemic_variance"], expected["epistemic_variance"], atol=1e-6)
    bl.set_stochastic(model, False)
    for found in plain.predict(X), model.predict(X):
        np.testing.assert_allclose(found["mean"], special.softmax(network(X), 1), atol=1e-6)


def test_time_distributed_takes_any_number_of_rows_and_steps():
    network = sequential(keras.layers.TimeDistributed(Dense(1)), shape=(None, 4))
    model = bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0))
    for x in X[:6].reshape(2, 3, 4), X.reshape(16, 4, 4):
        np.testing.assert_allclose(model.predict(x)["mean"], network(x), atol=1e-5)
    model.compile(keras.optimizers.SGD(0.0))
    padded = tf.data.Dataset.from_tensor_slices((x, x[..., :1])).padded_batch(8, ([None, 4], [None, 1]))
    expected = -np.mean(model.predictive(x).log_prob(x[..., :1]))
    assert model.fit(padded, verbose=0).history["nll"] == pytest.approx([expected], rel=1e-4)


def test_a_class_masked_by_minus_infinity_costs_nothing():
    network = sequential(Dense(3, kernel_initializer="zeros"), keras.layers.Rescaling(1, [0, 0, -np.inf]))
    model = bl.BayesianModel(network, "categorical")
    model.compile(keras.optimizers.SGD(0.1))
    assert model.fit(X, CLASSES % 2, batch_size=64, verbose=0).history["loss"] == pytest.approx([np.log(2)])
    answer = model.predict(X)
    assert all(np.isfinite(values).all() for values in answer.values()) and not answer["mean"][:, 2].any()


@pytest.mark.parametrize(("loss", "unit"), [("mae", 1e4), ("huber", 1e-4)])
def test_a_loss_on_errors_weighs_the_same_against_the_kl_in_any_units(loss, unit):
    """Huber is half the squared error within 1, where these errors all are."""
    kernels = []
    for own in 1.0, unit:
        network = sequential(bl.DenseFlipout(1, kernel_initializer="zeros", stochastic=False))
        model = bl.BayesianModel(network, bl.likelihoods.Gaussian(target_scale=own))
        model.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
        model.fit(X, own * Y / 5, shuffle=False, verbose=0)
        kernels.append(network.layers[0].kernel.numpy())
    assert kernels[0][0] > 0.02
    np.testing.assert_allclose(*kernels, atol=1e-5)
