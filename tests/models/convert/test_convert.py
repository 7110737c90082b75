import keras
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_digits

import bayesian_layers as bl
from bayesian_layers.models.convert.conversion import convert

X, Y = load_digits(return_X_y=True)
X = X.astype("float32")
IMAGES = X[:8].reshape(-1, 8, 8, 1)
QUIET = {"layer_options": {"posterior": bl.posteriors.Normal(initial_scale=1e-9)}}


@pytest.fixture(scope="module")
def trained():
    """What a user might have: adapted preprocessing, batch normalisation, a softmax, and a compile."""
    keras.utils.set_random_seed(0)
    scaling = layers.Normalization(axis=None)
    scaling.adapt(X)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            scaling,
            layers.Dense(32, "relu", name="first"),
            layers.BatchNormalization(momentum=0.8),
            layers.Dense(32, "relu", name="second"),
            layers.Dense(10, "softmax", name="last"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(X[:1200], Y[:1200], epochs=3, verbose=0)
    return model


@pytest.fixture(scope="module")
def tangled():
    """A functional model with a nested base, a shared layer, bare operations and a fixed batch size."""
    keras.utils.set_random_seed(0)
    base = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(
                4, 3, padding="same", kernel_initializer=keras.initializers.RandomNormal(0, 3), name="conv"
            ),
            layers.SpatialDropout2D(0.2, name="spatial"),
            layers.DepthwiseConv2D(3, name="depthwise"),
            layers.Conv2D(4, 2, strides=2, use_bias=False, trainable=False, name="frozen"),
            layers.Flatten(),
        ],
        name="base",
    )
    image = keras.Input((8, 8, 1), batch_size=8, name="image")
    x = layers.Dense(6, name="narrow")(base(image / 16, training=False))
    shared = layers.Dense(6, "tanh", bias_initializer="random_normal", name="shared")
    x = x + layers.Dropout(0.1, noise_shape=(None, 1), name="branch")(shared(shared(x)))
    logits = layers.Dense(3, name="head")(layers.Identity(name="features")(x))
    return keras.Model({"image": image}, layers.Softmax(name="softmax")(logits))


def draws(conversion, x):
    return np.asarray(bl.BayesianModel(conversion.network, "categorical", samples=4).predictive(x).draws)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("batch-ensemble", {}),
        ("lora-ensemble", {}),
        ("rank1", QUIET),
        ("mfvi", QUIET),
        ("mc-dropout", {"dropout_rate": 0.0}),
    ],
)
def test_without_noise_every_draw_is_the_trained_model(method, options, trained):
    conversion = convert(trained, method, **options)
    assert not conversion.network.compiled
    assert np.abs(draws(conversion, X[:50]) - trained(X[:50])[:, None]).max() < 1e-5


@pytest.mark.parametrize("method", ["rank1", "mfvi", "mc-dropout"])
def test_default_noise_keeps_the_accuracy_and_makes_draws_differ(method, trained):
    sampled = draws(convert(trained, method), X[1200:])
    accuracy = np.mean(np.argmax(trained(X[1200:]), 1) == Y[1200:])
    assert np.mean(sampled.mean(1).argmax(1) == Y[1200:]) > accuracy - 0.02 > 0.8
    assert sampled.std(1).max() > 0.01


@pytest.mark.parametrize("method", ["batch-ensemble", "sngp"])
def test_training_gives_uncertainty_and_leaves_the_original_alone(method, trained):
    before = trained.get_weights()
    model = bl.BayesianModel(convert(trained, method).network, "categorical", samples=4)
    model.compile("adam")
    model.fit(X[:1200], Y[:1200], epochs=4, verbose=0)
    predictive = model.predictive(X[1200:])
    assert np.mean(np.argmax(predictive.mean, 1) == Y[1200:]) > 0.85
    assert np.std(predictive.draws, axis=1).max() > 0.02
    for old, new in zip(before, trained.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_a_tangled_model_converts_reports_and_reloads(tangled, tmp_path):
    conversion = convert(tangled, "batch-ensemble", ensemble_size=2)
    assert set(conversion.changed) == {"base/conv", "base/depthwise", "narrow", "shared", "head", "softmax"}
    assert set(conversion.skipped) == {"base/frozen"}
    assert "  base/conv: Conv2D -> Conv2DBatchEnsemble" in str(conversion)
    assert "  base/frozen: it is frozen" in str(conversion)
    assert sum(isinstance(layer, bl.DenseBatchEnsemble) for layer in conversion.network.layers) == 3
    expected = tangled({"image": IMAGES})[:3]
    assert np.abs(draws(conversion, {"image": IMAGES[:3]}) - expected[:, None]).max() < 1e-5
    conversion.network.save(tmp_path / "network.keras")
    reloaded = keras.models.load_model(tmp_path / "network.keras")
    np.testing.assert_allclose(keras.ops.softmax(reloaded({"image": IMAGES[:3]})), expected, atol=1e-5)


def test_a_gp_head_sits_on_unchanged_features(tangled):
    conversion = convert(tangled, "sngp", spectral_bound=0.5)
    assert conversion.changed["head"] == "Dense -> RandomFeatureGaussianProcess, untrained"
    assert conversion.changed["base/conv"] == "Conv2D -> SpectralNormalization"
    old, new = (
        keras.Model(model.input, model.get_layer("features").output)({"image": IMAGES})
        for model in (tangled, conversion.network)
    )
    np.testing.assert_allclose(new, old, atol=1e-4)
    assert set(convert(tangled, "sngp", layers=[]).changed) == {"head", "softmax"}


def test_dropout_goes_where_it_was_or_where_it_is_asked_for(tangled, trained):
    existing = convert(tangled, "mc-dropout")
    assert set(existing.changed) == {"base/spatial", "softmax"}
    assert set(existing.skipped) == {"branch"}
    spatial = existing.network.get_layer("base").get_layer("spatial")
    assert (spatial.rate, spatial.by_channel) == (0.2, True)
    assert draws(existing, {"image": IMAGES}).std(1).min() > 0
    assert set(convert(tangled, "mc-dropout", layers=["narrow"]).changed) == {"narrow", "softmax"}
    assert convert(trained, "mc-dropout", dropout_rate=0.3).changed == {
        "second": "MCDropout(0.3) in front",
        "last": "now gives logits; MCDropout(0.3) in front",
    }


def test_named_layers_alone_are_converted(tangled):
    conversion = convert(tangled, "rank1", layers=["base"], logits=False)
    assert set(conversion.changed) == {"base/conv", "base/depthwise", "base/frozen"}
    np.testing.assert_allclose(np.sum(conversion.network({"image": IMAGES}), 1), 1, atol=1e-6)


def test_a_keras_application_keeps_its_predictions():
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=5)
    x = np.random.default_rng(0).normal(size=(8, 32, 32, 3)).astype("float32")
    for layer in model.layers:
        layer.momentum = 0.0
    model(x, training=True)  # Batch statistics, without which untrained activations vanish.
    expected = model(x)
    assert np.std(expected, axis=0).min() > 0.01
    conversion = convert(model, "batch-ensemble")
    assert (len(conversion.changed), len(conversion.skipped)) == (15 + 13 + 1, 0)
    np.testing.assert_allclose(keras.ops.softmax(conversion.network(x)), expected, atol=1e-3)


def test_the_plain_method_gives_the_same_network_as_logits(trained):
    model = bl.BayesianModel(convert(trained, "deterministic").network, "categorical")
    np.testing.assert_allclose(model.predict(X[:8])["mean"], trained(X[:8]), atol=1e-6)


def test_what_cannot_be_converted_is_explained(trained):
    class Subclassed(keras.Model):
        pass

    sequence = keras.Input((5, 2))
    recurrent = layers.SimpleRNN(2, name="rnn")(sequence)
    for model, method, options, message in [
        (Subclassed(), "rank1", {}, "Sequential or functional.*holds layers"),
        (keras.Sequential([layers.Dense(1)]), "rank1", {}, "built model"),
        (keras.Model(sequence, recurrent), "rank1", {}, "rnn: the method has no form of SimpleRNN"),
        (keras.Model(sequence, recurrent), "sngp", {}, "end in a Dense layer"),
        (keras.Model(sequence, layers.Dense(1, "relu")(recurrent)), "sngp", {}, "has relu"),
        (trained, "rank1", {"layers": ["third"]}, "first, second, last; got 'third'"),
        (trained, "rank1", {"factor_spread": -1}, "zero or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(model, method, **options)


def test_a_stateful_layer_is_refused_rather_than_made_to_forget():
    model = keras.Sequential(
        [keras.Input(batch_shape=(4, 3, 2)), layers.LSTM(4, stateful=True, name="memory")]
    )
    with pytest.raises(ValueError, match="'memory' has stateful=True"):
        convert(model, "batch-ensemble")
