"""The size of LiteRT and ONNX files, quantization and its report, and what is refused."""

import re

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

import bayesian_layers as bl
from bayesian_layers.export import rewrites, special_functions

X = np.random.default_rng(0).normal(size=(3, 64)).astype("float32")


def mlp(method, samples=32, width=256):
    network = bl.models.mlp((64,), 10, hidden_units=(width, width), method=method)
    return bl.BayesianModel(network, "categorical", samples=samples)


@pytest.mark.filterwarnings("error:The file will take")
@pytest.mark.parametrize("method", ["rank1", "mc-dropout"])
def test_factors_and_masks_add_less_than_half_to_the_plain_weights(method, assert_exports):
    plain = 4 * (65 * 256 + 257 * 256 + 257 * 10)
    model = mlp(method)
    for bias in (weight for weight in model.weights if weight.name == "bias"):  # Zeros would not be stored.
        bias.assign(np.random.normal(size=bias.shape))
    for path in assert_exports(model, {"inputs": X}).values():
        assert plain < path.stat().st_size < 1.5 * plain


def test_a_kernel_for_each_draw_is_announced_and_too_many_are_refused(runtimes, tmp_path):
    with pytest.warns(UserWarning, match="holds every draw") as caught:
        mlp("mfvi", 8, 64).export(tmp_path / "model", "litert")
    (announced,) = (float(m[1]) for w in caught if (m := re.search(r"about (\S+) MB", str(w.message))))
    assert (tmp_path / "model").stat().st_size / 1e6 == pytest.approx(announced, rel=0.1)
    with pytest.raises(ValueError, match=r"would take 3\.4 GB.*distill"):
        mlp("mfvi", 10_000).export(tmp_path / "large", "onnx")


def test_quantization_shrinks_the_file_and_reports_what_the_file_itself_scores(runtimes, digits, tmp_path):
    x_train, x, y_train, y = digits
    model = mlp("mc-dropout", 8, 128)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x_train, y_train, 256, 3, verbose=0)
    own = model.predict(x, verbose=0)["mean"]
    model.export(tmp_path / "half", "litert", quantize="float16")
    assert (tmp_path / "half").stat().st_size < 0.65 * 4 * model.count_params()
    report = model.export(tmp_path / "int8", "litert", quantize="int8", validation_data=(x, y))
    found = runtimes["litert"](tmp_path / "int8")({"inputs": x})["mean"]
    assert report["bytes"] == (tmp_path / "int8").stat().st_size < 0.45 * 4 * model.count_params()
    assert 1e-6 < np.abs(found - own).max() <= report["largest_difference"] < 0.13
    for prefix, mean in ("", own), ("exported_", found):
        assert report[f"{prefix}nll"] == pytest.approx(log_loss(y, mean), abs=2e-6)
        bins, gaps = np.ceil(mean.max(1) * 15).astype(int), (mean.argmax(1) == y) - mean.max(1)
        assert report[f"{prefix}ece"] == pytest.approx(
            np.abs(np.bincount(bins, gaps)).sum() / len(y), abs=2e-6
        )


def test_bad_requests_name_their_cause_and_write_nothing(runtimes, tmp_path):
    model, path = mlp("mc-dropout", 2, 4), tmp_path / "model"
    for options, message in [
        ({"format": "openvino"}, "Received: 'openvino'"),
        ({"format": "onnx", "quantize": "int8"}, "for the format 'litert'"),
        ({"format": "litert", "quantize": "int4"}, "Received: 'int4'"),
        ({"format": "litert", "preprocessors": {"text": print}}, "only a SavedModel"),
        ({"format": "onnx", "validation_data": (X, [0, 1, 10])}, "from 0 to 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.export(path, **options)
    odd = keras.Sequential(
        [keras.Input((2,)), keras.layers.Lambda(tf.math.bessel_i0e), keras.layers.Dense(2)]
    )
    for format in runtimes:
        with pytest.raises(ValueError, match=r"for BesselI0e\. A SavedModel"):
            bl.BayesianModel(odd, "categorical", samples=1).export(path, format)
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.export(path, "onnx")
    with pytest.raises(FileExistsError):
        model.export(tmp_path, "litert", overwrite=True)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("rewritten", "exact", "low", "high"),
    [
        (special_functions.log1p, np.log1p, -0.875, 1e6),
        (special_functions.expm1, np.expm1, -80, 80),
        (special_functions.softplus, lambda x: np.logaddexp(x, 0), -80, 1000),
        (special_functions.erfc, scipy.special.erfc, -8, 5),
        (special_functions.acos, np.arccos, -1, 1),
    ],
)
@given(data=st.data())
def test_a_rewritten_function_keeps_its_relative_precision(rewritten, exact, low, high, data):
    x = np.float32(data.draw(st.lists(st.floats(low, high) | st.floats(-0.25, 0.25), min_size=8, max_size=8)))
    np.testing.assert_allclose(rewritten(tf.constant(x)), exact(np.float64(x)), rtol=1e-5, atol=1e-36)


@given(st.floats(-4, 4.6), st.floats(-4, 3), st.floats(1e-4, 1 - 1e-4))
def test_the_incomplete_gamma_and_beta_functions_at_any_quantile(log_a, log_b, probability):
    a, b = np.exp([log_a]).astype("float32"), np.exp([log_b]).astype("float32")
    x = np.float32(scipy.special.gammaincinv(a, probability)).clip(1e-30)
    found = special_functions.igamma(tf.constant(a), tf.constant(x))
    np.testing.assert_allclose(found, scipy.special.gammainc(a, x), atol=2e-5 if a <= 25 else 3e-4)
    for p, q in (a, b), (b, a):
        x = np.float32(scipy.special.betaincinv(p, q, probability)).clip(1e-30)
        found = special_functions.betainc(*map(tf.constant, (p, q, x)))
        np.testing.assert_allclose(found, scipy.special.betainc(*map(np.float64, (p, q, x))), atol=1e-4)


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False), min_size=1)
)
def test_the_bits_of_a_float_by_arithmetic(values):
    x = np.float32([*values, -0.0, 1.0, np.nextafter(np.float32(4), 0)])
    np.testing.assert_array_equal(rewrites.bitcast_by_arithmetic(tf.constant(x), tf.uint32), x.view("uint32"))


def test_a_gp_heads_triangle_is_stored_without_most_of_its_zeros_and_never_as_int8(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 3)).astype("float32")
    head = bl.RandomFeatureGaussianProcess(1, num_features=512)
    model = bl.BayesianModel(keras.Sequential([keras.Input((3,)), head]), bl.likelihoods.Gaussian(0.5))
    model.fit_posterior(x, x[:, 0])
    report = model.export(tmp_path / "model", "litert", quantize="int8", validation_data=x[:50])
    assert 0.55 * 2 * 512**2 < report["bytes"] < 0.75 * 2 * 512**2  # Two bytes for each entry that is kept.


def test_int8_keeps_a_gp_heads_variance_where_the_data_are_dense(runtimes, tmp_path):
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(5000, 3)) @ random.normal(size=(3, 32)))
    head = bl.RandomFeatureGaussianProcess(1, num_features=256)
    model = bl.BayesianModel(
        keras.Sequential([keras.Input((32,), name="x"), head]), bl.likelihoods.Gaussian(0.3)
    )
    model.fit_posterior(x, x[:, 0])
    model.export(tmp_path / "model", "litert", quantize="int8")
    found = runtimes["litert"](tmp_path / "model")({"x": x[:50]})
    expected = model.predict(x[:50], verbose=0)
    np.testing.assert_allclose(found["epistemic_variance"], expected["epistemic_variance"], rtol=0.02)
