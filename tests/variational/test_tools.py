"""Penalties, I-BLM, pruning, temperature and several samples a step, against NumPy."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from scipy.spatial import distance

import bayesian_layers as bl
from bayesian_layers.model.objective import Step
from bayesian_layers.variational import (
    FunctionDiversity,
    NoiseContrastivePrior,
    WeightDiversity,
    initialize_iblm,
    prune,
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def model_of(shape, *layers, likelihood=None):
    network = keras.Sequential([keras.Input(shape), *layers])
    return bl.BayesianModel(network, likelihood or bl.likelihoods.Gaussian(0.5))


def step_of(model, x, y=None, passes=1):
    step = Step(model.network, model.likelihood, tf.constant(x), y, tf.ones([len(x)]), None)
    step.outputs = tf.concat([step.forward(step.x) for _ in range(passes)], 1)
    return step


def mean_cosine(vectors):
    return 1 - distance.pdist(vectors, "cosine").mean()


def test_weight_diversity_is_the_mean_cosine_of_the_members_factors():
    model = model_of((5,), first := bl.DenseRank1(3), second := bl.DenseBatchEnsemble(1))
    vectors = [*np.split(first.factors.numpy(), [5], 1), second.factors.numpy()[:, :3]]
    found = WeightDiversity(2.0)(step_of(model, normal(2, 5)))
    assert float(found) == pytest.approx(2 * np.mean([mean_cosine(v) for v in vectors]), rel=1e-5)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_function_diversity_compares_members_and_never_rows_or_passes(likelihood):
    given = bl.likelihoods.Gaussian(0.5) if likelihood == "gaussian" else likelihood
    model = model_of((5,), bl.DenseRank1(4, ensemble_size=3), likelihood=given)
    step = step_of(model, normal(7, 5), y=tf.zeros([7], tf.int32), passes=2)
    groups = step.outputs.numpy().reshape(14, 3, 4)
    if likelihood == "categorical":
        expected = [mean_cosine(special.softmax(members[:, 1:], 1)) for members in groups]
    elif likelihood == "bernoulli":
        expected = [mean_cosine(special.expit(np.outer(z, [-1, 1]))) for members in groups for z in members.T]
    else:
        expected = [np.exp(-distance.pdist(members, "sqeuclidean") / (4 * 0.25)) for members in groups]
    assert float(FunctionDiversity(3.0)(step)) == pytest.approx(3 * np.mean(expected), rel=1e-5)


@pytest.mark.parametrize("classes", [False, True])
def test_the_noise_contrastive_kl_and_its_gradient_match_the_closed_form(classes):
    layer = bl.DenseLocalReparameterization(2, posterior=bl.posteriors.Normal(initial_scale=0.3))
    model = model_of((3,), layer, likelihood="categorical" if classes else None)
    rows, y = 20_000, np.float32([[1, 0]])
    step = step_of(model, np.ones((rows, 3), "float32"), np.repeat(y, rows, 0))
    with tf.GradientTape() as tape:
        found = NoiseContrastivePrior(input_scale=0.5, output_scale=2.0, weight=3.0)(step)
    x = 1 + 0.5 * normal(rows, 3)
    with tf.GradientTape() as exact_tape:
        mean = (x @ layer.posterior.mean().numpy() - (0 if classes else y)) / 2
        variance = x**2 @ layer.posterior.variance() / 4
        exact = 3 * tf.reduce_sum(mean**2 + variance - 1 - tf.math.log(variance)) / 2 / rows
    log_variance_bias = special.digamma(1.5) - np.log(1.5)  # Of four Normal samples.
    assert float(found) == pytest.approx(float(exact) - 3 * log_variance_bias, rel=0.02)
    raw_scale = layer.kernel_weight.raw_scale
    np.testing.assert_allclose(
        tape.gradient(found, raw_scale), exact_tape.gradient(exact, raw_scale), rtol=0.05
    )


def test_penalties_train_under_xla_and_are_saved(tmp_path):
    penalties = [
        WeightDiversity(0.3),
        FunctionDiversity(0.2),
        NoiseContrastivePrior(input_scale=1, output_scale=2),
    ]
    model = model_of((3,), bl.DenseBatchEnsemble(2, ensemble_size=2), likelihood="categorical")
    model.compile("sgd", penalties=penalties, train_samples=2, split_batch=True, jit_compile=True)
    logs = model.fit(normal(4, 3), np.arange(4) % 2, verbose=0).history
    assert logs["loss"][0] > logs["nll"][0] + 0.1
    model.save(tmp_path / "model.keras")
    saved = keras.saving.load_model(tmp_path / "model.keras").get_compile_config()
    assert [entry["config"] for entry in saved["penalties"]] == [
        penalty.get_config() for penalty in penalties
    ]
    assert (saved["train_samples"], saved["split_batch"]) == (2, True)


@pytest.mark.parametrize("split", [False, True])
def test_members_train_on_all_rows_or_each_on_its_own_block(split):
    layer = bl.DenseBatchEnsemble(1, ensemble_size=2, kernel_initializer="zeros")
    model = model_of((1,), layer, likelihood=bl.likelihoods.Gaussian(1.0))
    model.compile(keras.optimizers.SGD(2.0), split_batch=split)
    model.train_on_batch(np.zeros((4, 1)), np.float32([1, 3, 10, 30]))
    # One step at this rate takes a member's bias to the mean of the targets that it saw.
    np.testing.assert_allclose(layer.bias.numpy()[:, 0], [2, 20] if split else [11, 11], rtol=1e-5)
    if split:
        with pytest.raises(ValueError, match="at least 2 rows"):
            model.fit(np.zeros((4, 1)), np.zeros(4), batch_size=1)


def test_function_diversity_in_a_split_batch_shows_all_members_the_first_ones_rows():
    model = model_of((5,), bl.DenseBatchEnsemble(4, ensemble_size=3), likelihood="categorical")
    x, y = normal(7, 5), tf.range(7) % 4
    split = Step(model.network, model.likelihood, tf.constant(x), y, tf.ones([7]), None, split_batch=True)
    expected = FunctionDiversity()(step_of(model, x[:3], y[:3]))
    assert float(FunctionDiversity()(split)) == pytest.approx(float(expected), rel=1e-5)


def regression(design, targets, variances):
    design = np.column_stack([design, np.ones(len(design))]).astype("float64")
    precision = np.eye(design.shape[1]) + design.T @ (design / variances[:, None])
    return np.linalg.solve(precision, design.T @ (targets / variances)), np.diag(precision) ** -0.5


def assert_unit(layer, unit, expected):
    units = layer.bias.shape[0]
    kernel, bias = (weight.distribution() for weight in layer.random_weights())
    for moment, values in zip(("mean", "stddev"), expected, strict=True):
        found = [np.reshape(getattr(part, moment)(), (-1, units))[:, unit] for part in (kernel, bias)]
        np.testing.assert_allclose(np.concatenate(found), values, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("rows", [2, 30])
def test_iblm_solves_each_units_regression_in_standardised_units(rows):
    x, y = normal(rows, 3), normal(rows, 2, seed=1)
    likelihood = bl.likelihoods.Heteroscedastic(target_mean=100.0, target_scale=10.0)
    model = model_of((3,), layer := bl.DenseFlipout(4, bias_posterior="normal"), likelihood=likelihood)
    before = layer.kernel.numpy()
    initialize_iblm(model, x, 100 + 10 * y, noise_variance=0.3)
    for unit in range(2):
        assert_unit(layer, unit, regression(x, y[:, unit], np.full(rows, 0.3)))
    assert np.array_equal(layer.kernel.numpy()[:, 2:], before[:, 2:])


@pytest.mark.parametrize(
    ("make", "channels_of_unit"),
    [
        (lambda **k: bl.Conv1DFlipout(4, 2, **k), lambda unit: [0, 1]),
        (lambda **k: bl.Conv1DReparameterization(4, 2, groups=2, **k), lambda unit: [unit // 2]),
        (lambda **k: bl.DepthwiseConv1DFlipout(2, depth_multiplier=2, **k), lambda unit: [unit // 2]),
    ],
)
def test_iblm_regresses_labels_on_a_convolutions_patches(make, channels_of_unit):
    x, labels, layer = normal(9, 4, 2), np.arange(9) % 3, make(bias_posterior="normal")
    model = model_of((4, 2), layer, keras.layers.Flatten(), keras.layers.Dense(3), likelihood="categorical")
    initialize_iblm(model, x, labels)
    counts = np.eye(3)[labels] + np.exp(-4)
    variances = np.log(1 + 1 / counts)
    targets = np.log(counts) - variances / 2
    rows, starts = np.transpose(list(itertools.product(range(9), range(3))))
    for unit in range(4):
        patches = [
            x[row, at : at + 2][:, channels_of_unit(unit)].ravel()
            for row, at in zip(rows, starts, strict=True)
        ]
        column = (rows, unit % 3)
        assert_unit(layer, unit, regression(patches, targets[column] - targets.mean(), variances[column]))


def test_iblm_gives_a_bernoulli_network_the_right_sign():
    x = normal(200, 2)
    model = model_of((2,), bl.DenseFlipout(3, "relu"), bl.DenseFlipout(1), likelihood="bernoulli")
    initialize_iblm(model, x, x[:, 0] > 0)
    assert np.mean((model.network(x)[:, 0] > 0) == (x[:, 0] > 0)) > 0.85


def test_pruning_ranks_all_layers_together_and_removes_mean_and_noise():
    first, second = bl.DenseFlipout(2, bias_posterior="normal"), bl.DenseReparameterization(1)
    model = model_of((2,), first, second)
    first.kernel_weight.assign([[1.0, -0.1], [5.0, 0.2]], np.array([[1, 0.01], [10, 0.1]]), where=True)
    second.kernel_weight.assign([[-0.3], [3.0]], np.array([[1.0], [1.0]]), where=True)
    bias_scale = first.bias_weight.scale().numpy()
    assert prune(model, 0.5) == prune(model, 0.5) == 3
    np.testing.assert_allclose(first.kernel, [[0, -0.1], [0, 0.2]])
    np.testing.assert_allclose(first.posterior.stddev(), [[0, 0.01], [0, 0.1]], atol=1e-6)
    np.testing.assert_allclose(second.kernel, [[0], [3]])
    assert np.array_equal(first.bias_weight.scale(), bias_scale)


def test_pruning_leaves_the_factors_of_a_rank1_cell():
    cell = bl.GRUCellRank1(2)
    network = keras.Sequential([keras.Input((3, 2)), keras.layers.RNN(cell), bl.DenseFlipout(1)])
    assert prune(network, 1.0) == 2
    assert cell.factors.numpy().all() and cell.recurrent_factors.numpy().all()


def test_kl_weight_is_a_temperature():
    x, y, steps = normal(8, 1), normal(8, 1, seed=1), 1500
    layer = bl.DenseLocalReparameterization(1, use_bias=False, kl_weight=0.25, num_examples=8)
    model = model_of((1,), layer, likelihood=bl.likelihoods.Gaussian(2.0))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, steps)), steps_per_execution=500
    )
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(steps), verbose=0)
    precision = 1 + (x**2).sum() / (4 * 0.25)  # Of prior · likelihood ** (1 / kl_weight).
    assert layer.posterior.stddev().numpy().item() == pytest.approx(precision**-0.5, rel=0.08)
    assert layer.kernel.numpy().item() == pytest.approx((x * y).sum() / (4 * 0.25) / precision, abs=0.05)


@pytest.mark.parametrize("samples", [1, 4])
def test_several_samples_a_step_divide_the_gradients_variance(samples):
    posterior = bl.posteriors.Normal(initial_scale=0.5)
    layer = bl.DenseReparameterization(4000, None, False, "zeros", posterior=posterior, num_examples=1)
    model = model_of((1,), layer, likelihood=bl.likelihoods.Gaussian(1.0))
    model.compile(keras.optimizers.SGD(1.0), train_samples=samples)
    logs = model.fit(np.ones((1, 1)), np.zeros((1, 4000)), verbose=0).history
    # Each unit's gradient is the mean of its own drawn weights.
    assert layer.kernel.numpy().var() == pytest.approx(0.25 / samples, rel=0.08)
    assert logs["kl"][0] == pytest.approx(4000 * (-0.375 - np.log(0.5)), rel=1e-4)


def plain():
    return model_of((2,), keras.layers.Dense(1))


def flipout():
    return model_of((2,), bl.DenseFlipout(2), likelihood="categorical")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WeightDiversity()(step_of(flipout(), normal(2, 2))), "two or more members"),
        (lambda: FunctionDiversity()(step_of(plain(), normal(2, 2))), "two or more members"),
        (lambda: FunctionDiversity(-1), "weight"),
        (lambda: NoiseContrastivePrior(input_scale=1, output_scale=1, samples=2), "3 or more"),
        (
            lambda: NoiseContrastivePrior(input_scale=1, output_scale=1)(step_of(plain(), normal(2, 2))),
            "has none",
        ),
        (lambda: prune(flipout(), 90), "from 0 to 1"),
        (lambda: prune(plain(), 0.5), "no random kernel"),
        (lambda: prune(model_of((2,), bl.DenseReparameterization(1, posterior="mixture")), 0.5), "Mixture"),
        (lambda: initialize_iblm(plain(), normal(3, 2), normal(3)), "runs none"),
        (lambda: initialize_iblm(flipout().network, normal(3, 2), [0, 1, 0]), "BayesianModel"),
        (lambda: initialize_iblm(flipout(), normal(3, 2), [0, 1]), "for 3 rows"),
        (lambda: initialize_iblm(flipout(), normal(3, 2), [0, 1, 2]), "labels"),
        (lambda: initialize_iblm(flipout(), normal(3, 2) * np.nan, [0, 1, 0]), "finite inputs"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
