"""With a GPU among the devices, Keras compiles with XLA unasked. What is exported there serves on a CPU."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.devices import cases
from bayesian_layers.export import NotPortable
from tests.machines.combining import layers_together
from tests.machines.tf_serving import graph_of, serve

CASES = {"layers": layers_together(), "wide_resnet": cases.builder_cases()["wide_resnet:deterministic"]}
X = np.random.default_rng(0).normal(size=(3, 4, 4, 4, 4)).astype("float32")


def assert_serves(model, x, path, expected, tolerance=1e-4):
    model.export(path)
    library = graph_of(path).graph_def.library
    assert not [word for word in (b"Cudnn", b"_XlaMustCompile") if word in library.SerializeToString()]
    ((name, _),) = graph_of(path).signature_def["serving_default"].inputs.items()
    (served,) = serve(path, {name: x})
    assert served.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(served[key], values, tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("name", CASES)
def test_trains_and_predicts_under_xla_and_its_export_answers_alike_without(name, gpu, tmp_path):
    x, y = CASES[name].batch(4)
    model = bl.BayesianModel(CASES[name].network(), CASES[name].likelihood, samples=4)
    model.compile("sgd", **CASES[name].options())
    before = [weight.numpy() for weight in model.trainable_weights]
    assert model.jit_compile and np.isfinite(model.fit(x, y, verbose=0).history["loss"]).all()
    assert not all(map(np.array_equal, before, model.trainable_weights))
    assert_serves(model, x, tmp_path / "1", model.predict(x, verbose=0), 1e-3)


def test_an_estimator_of_numbers_and_categories(gpu, tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"size": generator.random(200), "town": generator.choice(["Oslo", "Lima"], 200)})
    y = 3 * frame["size"] + (frame["town"] == "Oslo") + 0.1 * generator.normal(size=200)
    regressor = bl.estimators.BayesianRegressor(random_state=0, verbose=False).fit(frame, y)
    assert regressor.score(frame, y) > 0.9
    regressor.model_.export(tmp_path / "1")
    assert serve(tmp_path / "1") == []


def recurrent():
    x = keras.Input((3, 4))
    branches = [keras.layers.LSTM(2)(x), keras.layers.Bidirectional(keras.layers.GRU(2))(x)]
    return keras.Model(x, bl.DenseFlipout(2)(keras.layers.Concatenate()(branches)))


def convolutions():
    """Those for which Keras turns to XLA on a CPU, or to another layout on a GPU."""
    volume, first = keras.Input(X.shape[1:]), {"data_format": "channels_first", "bias_initializer": "ones"}
    image, line = volume[:, 0], volume[:, 0, 0]
    branches = [
        keras.layers.Conv1D(4, 2, groups=2, bias_initializer="ones")(line),
        keras.layers.Conv2D(8, 2, groups=4, activation="relu")(image),
        bl.Conv2DRank1(4, 2, groups=2, strides=(1, 2), ensemble_size=2)(image),
        keras.layers.Conv3D(2, 2, groups=2)(volume),
        keras.layers.Conv2D(3, 2, strides=(2, 1), **first)(image),
        keras.layers.DepthwiseConv2D(2, **first)(image),
    ]
    features = keras.layers.Concatenate()([keras.layers.Flatten()(branch) for branch in branches])
    return keras.Model(volume, keras.layers.Dense(2)(features))


@pytest.mark.parametrize(("network", "x"), [(recurrent, X[:, 0, 0, :3]), (convolutions, X)])
def test_an_export_is_the_same_wherever_it_was_made(network, x, assert_exports, tmp_path, request):
    on_cpu = bl.BayesianModel(network(), "categorical", samples=2)
    expected = on_cpu.predict(x, verbose=0)
    if network is convolutions:
        assert_serves(on_cpu, x, tmp_path / "on a CPU", expected)
    request.getfixturevalue("gpu")
    model = bl.BayesianModel(network(), "categorical", samples=2)
    model.set_weights(on_cpu.get_weights())
    model.compile("sgd")
    assert_serves(model, x, tmp_path / "1", expected)
    assert_exports(model, {"inputs": x}, expected=expected)
    assert all(layer.use_cudnn == "auto" for layer in model.network.layers if hasattr(layer, "use_cudnn"))


def test_a_mean_in_float16_is_served_without_xla_and_does_not_overflow(tmp_path):
    pooling = keras.layers.GlobalAveragePooling1D(dtype="mixed_float16")
    network = keras.Sequential(
        [keras.Input((3000, 2)), pooling, keras.layers.Rescaling(0.01, dtype="float32")]
    )
    x = np.full((1, 3000, 2), [100, 200], "float32")
    bl.BayesianModel(network, "categorical", samples=1).export(tmp_path / "1")
    (served,) = serve(tmp_path / "1", {"inputs": x})
    np.testing.assert_allclose(served["mean"], [np.exp([1, 2]) / np.exp([1, 2]).sum()], atol=1e-3)


def test_the_stand_in_for_tf_serving_has_no_xla_and_what_needs_it_is_refused(tmp_path):
    from tensorflow.compiler.tf2xla.python import xla

    def model_with(function):
        layers = [keras.Input((2,)), keras.layers.Lambda(tf.function(function, jit_compile=True), (2,))]
        return bl.BayesianModel(keras.Sequential(layers), "categorical", samples=1)

    with pytest.raises(NotPortable, match="XlaOptimizationBarrier"):
        model_with(lambda x: xla.optimization_barrier(x)[0]).export(tmp_path / "1")
    assert not list(tmp_path.iterdir())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bayesian_layers.export.saved_model.remove_xla", lambda library: None)
        model_with(tf.sin).export(tmp_path / "2")
    with pytest.raises(RuntimeError, match="XLA compilation disabled"):
        serve(tmp_path / "2")
