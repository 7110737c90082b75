"""The SavedModel meets TF Serving's rules and answers as `predictive` does."""

import gc
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from tests.machines.tf_serving import graph_of, warmup_requests
from tests.machines.tf_serving import serve as tf_serving

Dense = keras.layers.Dense
X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def network(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """{path: model}, covering each kind of randomness."""
    keras.utils.set_random_seed(0)
    mixed = network(bl.DenseFlipout(8, "relu"), bl.MCDropout(), bl.DenseRank1(3, posterior="cauchy"))
    sngp = network(
        bl.SpectralNormalization(Dense(8), bound=0.5), bl.RandomFeatureGaussianProcess(1, num_features=16)
    )
    models = [
        bl.BayesianModel(mixed, "categorical"),
        bl.BayesianModel(sngp, "bernoulli"),
        bl.BayesianModel([network(Dense(2)), network(Dense(2))], "heteroscedastic"),
    ]
    models[1].fit_posterior(X)
    found = {tmp_path_factory.mktemp("serving") / "1": model for model in models}
    for path, model in found.items():
        model.export(path)
    return found


def signature_of(path):
    graph = graph_of(path)
    assert list(graph.meta_info_def.tags) == ["serve"] and "_XlaMustCompile" not in str(
        graph.graph_def.library
    )
    return graph.signature_def["serving_default"]


def test_the_cpp_loader_answers_as_predictive_from_eight_threads(exports):
    sizes = [0, 1, 7, 64] * 8
    for path, model in exports.items():
        p, answers = model.predictive(X, seed=0), tf_serving(path, *({"inputs": X[:rows]} for rows in sizes))
        assert np.min(p.epistemic_variance) > 0 and answers[0].keys() == model.predict(X).keys()
        np.testing.assert_equal(answers, answers[:4] * 8)
        for rows, answer in zip(sizes[:4], answers, strict=False):
            for name, values in answer.items():
                np.testing.assert_allclose(values, getattr(p, name)[:rows], atol=1e-5)


def test_rows_lead_every_tensor_and_the_warmup_request_runs(exports):
    path = next(iter(exports))
    signature = signature_of(path)
    for info in (*signature.inputs.values(), *signature.outputs.values()):
        assert info.tensor_shape.dim[0].size == -1 and info.dtype == tf.float32.as_datatype_enum
    (request,) = warmup_requests(path)
    serve = tf.saved_model.load(str(path)).signatures[request.model_spec.signature_name]
    assert serve(**{name: tf.make_ndarray(value) for name, value in request.inputs.items()})[
        "mean"
    ].shape == (1, 3)
    x = X[:3].copy()
    x[1, 2] = np.nan
    for name, value in serve(inputs=x).items():
        assert np.isnan(value[1]).all()
        np.testing.assert_allclose(value[::2], serve(inputs=X[:3])[name][::2], atol=1e-6)


def test_keras_opens_an_export_as_a_layer_that_outlives_another_copy(exports):
    path, model = next(iter(exports.items()))
    layer = keras.layers.TFSMLayer(str(path))
    keras.layers.TFSMLayer(str(path), call_endpoint="serving_default")(X)
    gc.collect()
    np.testing.assert_allclose(layer(X)["mean"], model.predict(X)["mean"], atol=1e-5)
    with pytest.raises(ValueError, match="Received: 'torch'"):
        model.export(path.with_name("2"), format="torch")


def test_nothing_is_overwritten_unasked(exports, tmp_path):
    path, model = list(exports.items())[2]
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.export(path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        model.export(tmp_path, overwrite=True)
    model.export(path, "tf_saved_model", overwrite=True)
    assert [item.name for item in path.parent.iterdir()] == ["1"]


def test_named_and_text_inputs_under_mixed_precision_and_replicas(two_replicas, tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    with two_replicas.scope():
        size, colour = keras.Input((1,), name="size"), keras.Input((1,), dtype="string", name="colour")
        encoded = keras.layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot")(colour)
        logits = bl.DenseRank1(2)(keras.layers.Concatenate()([size, encoded]))
        model = bl.BayesianModel(keras.Model([size, colour], logits), "categorical")
    model.export(tmp_path / "1")
    x = {"size": X[:2, :1], "colour": np.array([["red"], ["green"]])}
    (served,) = tf_serving(tmp_path / "1", x)
    assert served["mean"].dtype == np.float32
    np.testing.assert_allclose(served["mean"], model.predict(x)["mean"], atol=1e-3)


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server on PATH"
)
def test_tf_serving_answers_over_rest(exports):
    path, model = next(iter(exports.items()))
    with socket.create_server(("127.0.0.1", 0)) as rest, socket.create_server(("127.0.0.1", 0)) as grpc:
        port, grpc_port = rest.getsockname()[1], grpc.getsockname()[1]
    flags = [
        f"--port={grpc_port}",
        f"--rest_api_port={port}",
        "--model_name=m",
        f"--model_base_path={path.parent}",
    ]
    body, reply = json.dumps({"instances": X[:7].tolist()}).encode(), None
    with subprocess.Popen(["tensorflow_model_server", *flags]) as server:
        try:
            for _ in range(60):
                try:
                    reply = json.load(
                        urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models/m:predict", body, 10)
                    )
                    break
                except OSError:
                    time.sleep(1)
        finally:
            server.terminate()
    assert reply is not None, "the server did not answer within a minute"
    for name, expected in model.predict(X[:7]).items():
        np.testing.assert_allclose([row[name] for row in reply["predictions"]], expected, atol=1e-5)


def test_only_requests_that_ran_are_written_for_warmup(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "jpeg")])
    def decode(files):
        return tf.map_fn(
            lambda file: tf.cast(tf.io.decode_jpeg(file, 1), tf.float32)[0, :, :], files, tf.float32
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "level")])
    def constant(levels):
        return levels[:, None, None] * tf.ones([70, 1])

    layers = [keras.layers.Conv1D(2, 64), keras.layers.GlobalAveragePooling1D(), bl.DenseFlipout(2)]
    model = bl.BayesianModel(keras.Sequential([keras.Input((None, 1)), *layers]), "categorical", samples=2)
    model.export(tmp_path / "1", preprocessors={"jpeg": decode, "level": constant})
    signatures = tf.saved_model.load(str(tmp_path / "1")).signatures
    (request,) = warmup_requests(tmp_path / "1")
    assert request.model_spec.signature_name == "level"
    found = signatures["level"](level=tf.make_ndarray(request.inputs["level"]))["mean"]
    np.testing.assert_allclose(found, model.predict(np.zeros((1, 70, 1)))["mean"], atol=1e-6)
    jpeg = tf.io.encode_jpeg(np.zeros((1, 70, 1), np.uint8)).numpy()
    (served,) = tf_serving(tmp_path / "1", {"jpeg": np.array([jpeg], object)}, signature="jpeg")
    np.testing.assert_allclose(served["mean"], found, atol=1e-6)


def test_inputs_keep_names_that_a_graph_does_not_allow(tmp_path):
    names = ["floor area", "Price", "größe", "2nd"]
    inputs = {name: keras.Input((1,), name=name) for name in names}
    logits = bl.DenseRank1(2)(keras.layers.Concatenate()(list(inputs.values())))
    model = bl.BayesianModel(keras.Model(inputs, logits), "categorical", samples=4)
    model.export(tmp_path / "1")
    (request,) = warmup_requests(tmp_path / "1")
    assert set(signature_of(tmp_path / "1").inputs) == set(request.inputs) == set(names)
    x = {name: X[:3, place, None] for place, name in enumerate(names)}
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    found = served(**{name: tf.constant(values) for name, values in x.items()})
    np.testing.assert_allclose(found["mean"], model.predict(x)["mean"], atol=1e-6)


def test_loading_warns_of_no_custom_gradient(tmp_path, caplog):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "silu"), keras.layers.Dense(2)])
    bl.BayesianModel(network, "categorical").export(tmp_path / "1")
    tf.saved_model.load(str(tmp_path / "1"))
    assert "custom gradients" not in caplog.text
