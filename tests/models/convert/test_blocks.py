"""Converting the layers inside custom layers and subclassed models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bayesian_layers as bl
from bayesian_layers._draws.members import FixedBlocks
from bayesian_layers.models import convert

X = np.random.default_rng(0).normal(size=(12, 3, 4)).astype("float32")
Y = np.arange(12) % 3


class Residual(keras.Layer):
    """It has no `build`, holds its layers in several ways, and takes a flag."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.2, name="attention")
        self.steps = [layers.Dense(5, "tanh", name="widen"), layers.Dropout(0.3, name="drop")]
        self.rest = {
            "out": keras.Sequential([layers.LayerNormalization(), layers.Dense(4, name="back")], name="out")
        }
        self.first = self.steps[0]

    def call(self, x, context, causal=False):
        x = x + self.attention(x, context, use_causal_mask=causal)
        return x + self.rest["out"](self.steps[1](self.first(x)))


class Classifier(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block = Residual(name="block")
        self.last = layers.Dense(3, "softmax", name="last")

    def build(self, shape):
        self.shift = self.add_weight(shape[1:], "random_normal")

    def call(self, x):
        x = x + self.shift
        return self.last(keras.ops.mean(self.block(x, x, causal=True), 1))


OWN = {"Residual": Residual, "Classifier": Classifier}
PROJECTIONS = {f"block/attention/{name}" for name in ("query", "key", "value", "attention_output")}


@pytest.fixture(scope="module")
def subclassed():
    keras.utils.set_random_seed(0)
    model = Classifier(name="classifier")
    model(X)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.fixture(scope="module")
def functional():
    keras.utils.set_random_seed(0)
    x = keras.Input((3, 4))
    hidden = layers.Flatten()(Residual(name="block")(x, 2 * x, causal=True))
    return keras.Model(x, layers.Dense(3, "softmax", name="last")(hidden))


def state(model):
    return [
        (id(part), part.trainable, [w.numpy().tobytes() for w in part.weights])
        for part in model._flatten_layers()
    ]


@pytest.mark.parametrize(
    ("form", "method", "changed"),
    [
        ("functional", "batch-ensemble", {"block/attention", "block/widen", "block/out/back", "last"}),
        ("subclassed", "lora-ensemble", {*PROJECTIONS, "block/widen", "block/out/back", "last"}),
        ("subclassed", "deterministic", {"last"}),
    ],
)
def test_the_result_is_the_same_function_and_reloads(form, method, changed, request, tmp_path):
    trained = request.getfixturevalue(form)
    before = state(trained)
    conversion = convert(trained, method)
    assert set(conversion.changed) == changed
    assert set(conversion.skipped) == ({"classifier"} if method == "lora-ensemble" else set())
    np.testing.assert_allclose(keras.ops.softmax(conversion.network(X)), trained(X), atol=1e-5)

    for weight in conversion.network.weights:
        weight.assign(weight + np.random.normal(0, 0.1, weight.shape))
    conversion.network.save(tmp_path / "network.keras")
    loaded = keras.models.load_model(tmp_path / "network.keras", OWN, safe_mode=True)
    with FixedBlocks().active():  # Bare calls would move an ensemble's members round.
        np.testing.assert_allclose(loaded(X), conversion.network(X), atol=1e-6)
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in conversion.network.weights]
    assert state(trained) == before


def test_a_lora_ensemble_trains_only_its_updates_and_heads_and_exports(functional, tmp_path):
    network = convert(functional, "lora-ensemble", layers=["query", "widen"], ensemble_size=2).network
    model = bl.BayesianModel(network, "categorical")
    before = network.get_weights()
    model.compile(keras.optimizers.Adam(0.05))
    model.fit(X, Y, batch_size=4, verbose=0)
    moved = [w.name for w, old in zip(network.weights, before, strict=True) if (w.numpy() != old).any()]
    assert moved == ["down", "up", "down", "up", "bias", "up"]
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", OWN)
    assert [weight.name for weight in loaded.trainable_weights] == moved
    loaded.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](tf.constant(X))
    members = [keras.ops.softmax(rows) for rows in np.split(network(np.tile(X, (2, 1, 1))), 2)]
    np.testing.assert_allclose(served["mean"], np.mean(members, 0), atol=1e-5)
    assert np.min(served["mutual_information"]) > 0


def test_dropout_in_a_block_is_left_on(subclassed):
    conversion = convert(subclassed, "mc-dropout")
    assert sorted(path.split("/")[-2] for path in conversion.changed if path != "last") == [
        "attention",
        "block",
    ]
    assert not conversion.skipped
    model = bl.BayesianModel(conversion.network, "categorical", samples=4)
    draws = model.predictive(X).draws.numpy()
    assert draws.std(1).min() > 1e-4
    np.testing.assert_allclose(model.predictive(X[::-1], batch_size=6).draws[::-1], draws, atol=1e-5)


class Plain(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.last = layers.Dense(4, name="hidden"), layers.Dense(3, name="last")

    def call(self, x):
        return self.last(self.hidden(x))


def test_a_subclassed_model_gets_a_gp_head_or_dropout_before_its_head():
    trained = Plain()
    trained(X[:, 0])
    network = convert(trained, "sngp", head_options={"num_features": 8}).network
    assert isinstance(network.block.last, bl.RandomFeatureGaussianProcess)
    np.testing.assert_allclose(network.block.hidden(X[:, 0]), trained.hidden(X[:, 0]), atol=1e-5)
    conversion = convert(trained, "mc-dropout")
    assert conversion.changed == {"last": "MCDropout(0.1) in front"}
    assert np.abs(conversion.network(X[:, 0]) - trained(X[:, 0])).max() > 0.01
    bl.set_stochastic(conversion.network, False)
    np.testing.assert_allclose(conversion.network(X[:, 0]), trained(X[:, 0]), atol=1e-6)


class Awkward(keras.Layer):
    """Uses its layers in one of the ways that an exchange would break."""

    def __init__(self, how, **kwargs):
        super().__init__(**kwargs)
        self.how, self.dense, self.drop = how, layers.Dense(4, name="dense"), layers.Dropout(0.5, name="drop")
        self.hidden_away = lambda x, dense=self.dense: dense(x)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x, training=None):
        match self.how:
            case "closure":
                return self.hidden_away(x)
            case "kernel":
                return x @ self.dense.kernel
            case "time first":
                return tf.transpose(self.dense(tf.transpose(x, [1, 0, 2])), [1, 0, 2])
            case "by type":
                return self.dense(x) * (2 if isinstance(self.dense, layers.Dense) else 1)
            case "if training":
                return self.drop(x, training=True) if training else x


class OwnNoise(keras.Layer):
    def call(self, x, training=None):
        return tf.nn.dropout(x, 0.5) if training else x


@pytest.mark.parametrize(
    ("make", "method", "path", "reason"),
    [
        (lambda: Awkward("closure", name="block"), "batch-ensemble", "block/dense", "cannot be exchanged"),
        (lambda: Awkward("kernel", name="block"), "lora-ensemble", "block/dense", "does not call it"),
        (lambda: Awkward("time first", name="block"), "batch-ensemble", "block/dense", "batch's rows"),
        (lambda: Awkward("by type", name="block"), "batch-ensemble", "block/dense", "other outputs"),
        (lambda: Awkward("if training", name="block"), "mc-dropout", "block/drop", "does not call it"),
        (lambda: OwnNoise(name="block"), "mc-dropout", "block", "training only"),
        (lambda: layers.GaussianDropout(0.2, name="block"), "mc-dropout", "block", "no form of Gaussian"),
    ],
)
def test_what_cannot_be_reached_is_copied_and_listed(make, method, path, reason):
    trained = keras.Sequential([keras.Input((3, 4)), make(), layers.Dense(2)])
    conversion = convert(trained, method)
    assert reason in conversion.skipped[path] and path not in conversion.changed
    bl.set_stochastic(conversion.network, False)
    np.testing.assert_allclose(conversion.network(X), trained(X), atol=1e-5)


def test_a_layer_that_a_block_shares_is_listed_and_stays_the_users_own():
    class Holder(keras.Layer):
        def __init__(self, inner, **kwargs):
            super().__init__(**kwargs)
            self.inner = inner

        def call(self, x):
            return self.inner(x)

        def get_config(self):
            return super().get_config() | {"inner": self.inner}

    shared, x = layers.Dense(4, name="shared"), keras.Input((3, 4))
    trained = keras.Model(x, layers.Dense(2)(shared(Holder(shared, name="holder")(x))))
    before = state(trained)
    conversion = convert(trained, "lora-ensemble")
    assert "shares layers" in conversion.skipped["holder/shared"]
    assert not {id(w) for w in conversion.network.weights} & {id(w) for w in trained.weights}
    np.testing.assert_allclose(conversion.network(X), trained(X), atol=1e-5)
    assert state(trained) == before


def test_a_softmax_in_a_models_own_code_is_listed_and_a_model_with_no_config_refused():
    class Squashed(Plain):
        def call(self, x):
            return tf.nn.softmax(super().call(x))

    class Unsaved(Plain):
        def __init__(self, width):
            super().__init__()

    squashed, unsaved = Squashed(name="model"), Unsaved(object())
    squashed(X), unsaved(X)
    assert "probabilities" in convert(squashed, "rank1").skipped["model"]
    with pytest.raises(ValueError, match="Unsaved cannot be rebuilt from its config"):
        convert(unsaved, "rank1")
