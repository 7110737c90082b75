import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy.spatial.distance import cdist

import bayesian_layers as bl
from bayesian_layers.calibration.distance_scaling import doubted
from bayesian_layers.calibration.layer_distance import LayerDistance
from bayesian_layers.calibration.perturbations import KINDS, perturbed
from bayesian_layers.predictive import Parameters, Predictive

fit = bl.calibration.fit_distance_scaling


def nll_and_gap(model, x, y):
    """The gap is the mean confidence less the accuracy."""
    p = model.predict(x)["mean"]
    return -np.log(p[np.arange(len(y)), y]).mean(), p.max(1).mean() - np.mean(p.argmax(1) == y)


@pytest.fixture(scope="module")
def trained(digits):
    keras.utils.set_random_seed(0)
    x, _, y, _ = digits
    network = bl.models.mlp((8, 8, 1), 10, hidden_units=(64, 64))
    network.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    network.fit(x[:900].reshape(-1, 8, 8, 1), y[:900], batch_size=100, epochs=25, verbose=0)
    plain, scaled = bl.BayesianModel(network), bl.BayesianModel(network)
    images = x.reshape(-1, 8, 8, 1)
    fit(scaled, images[900:], y[900:], training_data=(images[:900], y[:900]))
    return plain, scaled


def test_rotated_digits_are_doubted_and_ordinary_ones_are_not(trained, digits):
    (plain, scaled), x, y = trained, digits[1].reshape(-1, 8, 8, 1), digits[3]
    assert nll_and_gap(scaled, x, y)[0] < 1.1 * nll_and_gap(plain, x, y)[0]
    assert np.mean(plain.predict(x)["confidence"] - scaled.predict(x)["confidence"]) < 0.03
    turned = np.rot90(x, axes=(1, 2))
    before, after = (np.array(nll_and_gap(one, turned, y)) for one in trained)
    assert (after < before / 2).all()
    for rows in x, turned, 1e4 * x:
        own, changed = (one.predict(rows) for one in trained)
        np.testing.assert_array_equal(changed["mean"].argmax(1), own["mean"].argmax(1))
        assert (changed["confidence"] <= own["confidence"] + 1e-6).all()


def test_every_route_has_the_stage(trained, digits, tmp_path):
    scaled, x, y = trained[1], np.rot90(digits[1].reshape(-1, 8, 8, 1), axes=(1, 2))[:50], digits[3][:50]
    expected = scaled.predict(x)["mean"]
    scaled.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(x, batch_size=7)["mean"], expected, atol=1e-4)
    np.testing.assert_allclose(loaded.predictive(x).mean, expected, atol=1e-4)
    loaded.compile()
    assert loaded.evaluate(x, y, verbose=0) == pytest.approx(nll_and_gap(scaled, x, y)[0], rel=1e-3)


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_a_regression_widens_far_from_its_rows_and_keeps_its_mean(likelihood):
    random = np.random.default_rng(0)
    x = random.normal(size=(900, 4)).astype("float32")
    layers = [keras.layers.Dense(32, "tanh"), bl.DenseBatchEnsemble(1, ensemble_size=2)]
    network = keras.Sequential([keras.Input((4,)), *layers])
    model = bl.BayesianModel(
        network, bl.likelihoods.Gaussian(0.1) if likelihood == "gaussian" else likelihood
    )
    network.layers[-1].kernel.assign(3 * network.layers[-1].kernel)
    mean = model.predict(x)["mean"]
    y = mean + 0.1 * random.normal(size=mean.shape) if likelihood == "gaussian" else random.poisson(mean)
    before = [model.predict(rows) for rows in (x[600:], 6 * x[600:])]
    fit(model, x[300:600], y[300:600], training_data=x[:300])
    after = [model.predict(rows) for rows in (x[600:], 6 * x[600:])]
    near, far = (new["variance"] / old["variance"] for new, old in zip(after, before, strict=True))
    assert 0.999 < np.median(near) < 1.05 and np.median(far) > 1.5
    np.testing.assert_allclose(after[1]["mean"], before[1]["mean"], rtol=1e-3, atol=1e-5)


def test_given_shifted_rows_decide_what_a_distance_costs(trained, digits):
    network, x, y = trained[0].network, digits[0].reshape(-1, 8, 8, 1), digits[2]
    model, far = bl.BayesianModel(network), np.rot90(x[900:], axes=(1, 2))
    own = model.predict(far)
    # These far rows are always right, so there is nothing to doubt.
    fit(model, x[900:], y[900:], training_data=x[:900], shifted_data=(far, own["mean"].argmax(1)))
    assert np.mean(own["confidence"] - model.predict(far)["confidence"]) < 0.01


def test_padding_does_not_move_a_sequences_answer():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 9, (120, 6)) * (np.arange(6) < random.integers(2, 7, (120, 1)))
    layers = [keras.layers.Embedding(20, 8, mask_zero=True), keras.layers.Dense(8, "relu")]
    layers += [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3, kernel_initializer="he_normal")]
    model = bl.BayesianModel(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]), "categorical")
    labels = model.predict(tokens)["mean"].argmax(1)
    stage = fit(model, tokens[60:], labels[60:], training_data=tf.data.Dataset.from_tensors(tokens[:60]))
    assert len(stage.layers) == 2
    strange = np.where(tokens > 0, tokens + 10, 0)[:9]
    short, padded = (model.predict(rows)["mean"] for rows in (strange, np.pad(strange, [(0, 0), (0, 5)])))
    np.testing.assert_allclose(short, padded, atol=1e-5)


def test_too_few_rows_are_refused(trained, digits):
    model, x, y = bl.BayesianModel(trained[0].network), digits[1].reshape(-1, 8, 8, 1), digits[3]
    with pytest.raises(ValueError, match="at least 20 rows in `training_data`"):
        fit(model, x, y, training_data=x[:5])
    with pytest.raises(ValueError, match="at least 20 validation rows"):
        fit(model, x[:5], y[:5], training_data=x)
    assert not model.stages


@given(st.integers(0, 99), st.floats(-30, 30), st.floats(0.01, 20), st.sampled_from([1, 1e3]))
def test_doubt_keeps_the_order_of_the_classes_and_a_mask(seed, excess, level, size):
    logits = np.random.default_rng(seed).normal(0, size, (5, 3, 4)).astype("float32")
    logits[..., 0] = -np.inf
    before = Predictive(bl.likelihoods.Categorical(), Parameters(tf.constant(logits)))
    after = doubted(before, tf.fill([5], np.float32(excess)), level)
    ordered = np.take_along_axis(after.mean.numpy(), np.argsort(before.mean, 1), 1)[:, -2:]
    assert (np.diff(ordered) >= -1e-6).all() and not after.mean.numpy()[:, 0].any()
    assert (after.confidence <= before.confidence + 1e-4).numpy().all()
    assert np.abs(after.mean - before.mean).max() <= special.expit(excess) + 1e-3


@given(st.integers(0, 99), st.integers(3, 12))
def test_the_distance_is_mahalanobiss_and_summaries_add_up(seed, width):
    random = np.random.default_rng(seed)
    labels, units = np.arange(200) % 3, np.ones(width, "float32")
    rows = np.float32(random.normal(0, 2, (3, width))[labels] + random.normal(size=(200, width)))
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    directions, sizes = rows / lengths, np.log(lengths[:, 0])
    centres = np.stack([directions[labels == k].mean(0) for k in range(3)])
    precision = np.linalg.inv(np.cov((directions - centres[labels]).T, bias=True))
    expected = cdist(directions, centres, "mahalanobis", VI=precision).min(1) ** 2
    expected += (sizes - sizes.mean()) ** 2 / sizes.var()
    first = LayerDistance.of(rows[:100], labels[:100], units)
    for found in (
        LayerDistance.of(rows, labels, units),
        LayerDistance.of(rows[100:], labels[100:], units, first),
    ):
        np.testing.assert_allclose(found(tf.constant(rows)), expected, rtol=0.02, atol=0.02)


def test_a_class_of_one_row_has_no_centre():
    rows = np.random.default_rng(0).normal(size=(40, 5)).astype("float32")
    found = LayerDistance.of(rows, np.arange(40) // 39, np.ones(5, "float32"))
    assert found.counts.tolist() == [40]


@pytest.mark.parametrize(
    "batch",
    [
        np.random.default_rng(0).integers(0, 256, (9, 10, 12, 3)).astype("uint8"),
        np.where(np.eye(9, 5) > 0, np.nan, np.random.default_rng(0).normal(size=(9, 5))),
        np.array([f"a{i} b{i} c{i}".encode() for i in range(9)], object),
    ],
    ids=["images", "numbers", "texts"],
)
def test_every_perturbation_changes_the_rows_and_keeps_their_form(batch):
    batch, random = tf.constant(batch), np.random.default_rng(0)
    for turn in range(KINDS):
        copy = perturbed(batch, turn, random, in_place=False)
        assert (copy.shape, copy.dtype) == (batch.shape, batch.dtype)
        is_present = batch.numpy() == batch.numpy()
        assert (copy.numpy() != batch.numpy())[is_present].any()
        assert np.mean(copy.numpy() == copy.numpy()) > 0.7


@pytest.mark.parametrize("size", [1e2, 1e4, 1e9])
@pytest.mark.parametrize("mask", [-np.inf, -1e15])
def test_a_far_row_is_doubted_however_large_its_logits(size, mask):
    logits = np.float32([[[-size, 0.2 * size, size, mask]]])
    before = Predictive(bl.likelihoods.Categorical(), Parameters(tf.constant(logits)))
    mean = doubted(before, tf.constant([20.0]), 1.0).mean.numpy()[0]
    assert mean.argmax() == 2 and mean[2] < 0.45 and mean[3] == 0


@pytest.mark.parametrize("source", ["validation rows", "shifted_data"])
def test_rows_of_no_finite_likelihood_are_refused(source):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model, x = bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0)), np.arange(80.0).reshape(40, 2) / 80
    wild = np.where(np.arange(40) < 3, 1e25, 0)
    y, shifted = (0 * wild, (x, wild)) if source == "shifted_data" else (wild, None)
    with pytest.raises(ValueError, match=f"3 of 40 in .*{source}"):
        fit(model, x, y, training_data=x, shifted_data=shifted)
    assert not model.stages


def test_a_one_vs_all_model_is_doubted_too_and_keeps_its_classes(trained, digits):
    (x, x_test), (y, y_test) = (part.reshape(-1, 8, 8, 1) for part in digits[:2]), digits[2:]
    model = bl.BayesianModel(trained[0].network, "one-vs-all")
    before = model.predict(x_test + 3, verbose=0)
    fit(model, x_test, y_test, training_data=(x, y))
    after = model.predict(x_test + 3, verbose=0)
    assert after["confidence"].mean() < before["confidence"].mean() - 0.1
    assert np.mean(after["mean"].argmax(1) == before["mean"].argmax(1)) > 0.95  # But for ties at 1.
