import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import BayesianRidge

import bayesian_layers as bl
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import ArraySplit
from bayesian_layers.experiments.training.cifar import cifar_plan
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.recipes.data import TableData
from bayesian_layers.recipes.training import batches
from bayesian_layers.recipes.training.folds import MemberRows
from bayesian_layers.recipes.training.input_noise import noise_scales, with_noise
from bayesian_layers.recipes.training.optimizers import Schedule, l2_penalties, make_optimizer
from bayesian_layers.recipes.training.plan import Plan, default_plan
from bayesian_layers.recipes.training.rounds import TrainInRounds, rounds_in_memory
from bayesian_layers.recipes.training.small_tables import need_for_regularization
from bayesian_layers.recipes.training.stopping import KeepBest

CIFAR = Settings(model="wrn-28-10", recipe="cifar")
NUMBERS = ArraySplit(np.arange(23, dtype="float32")[:, None], np.arange(23, dtype="int32"))


@given(st.integers(2, 10**8))
def test_any_number_of_rows_gets_enough_steps_and_few_checkpoints(rows):
    plan = default_plan(Settings(), rows)
    steps_per_pass = rows // plan.batch_size
    assert 2000 <= plan.steps < 50_000 + plan.steps_per_epoch
    assert plan.epochs <= 20
    assert plan.steps_per_epoch % steps_per_pass == 0


def test_epochs_that_the_user_gives_are_single_passes():
    plan = default_plan(Settings(epochs=3, batch_size=10), 95)
    assert (plan.epochs, plan.steps_per_epoch, plan.batch_size) == (3, 9, 10)


@pytest.mark.parametrize(
    ("method", "batch_size", "peak", "epochs", "milestones"),
    [
        ("deterministic", 512, 0.4, 200, (60, 120, 160)),
        ("mc-dropout", 512, 0.2, 200, (60, 120, 160)),
        ("batch-ensemble", 128, 0.1, 250, (100, 200, 225)),
        ("rank1", 128, 0.1, 250, (100, 200, 225)),
        ("mfvi", 512, 0.4, 250, (75, 150, 200)),
        ("sngp", 256, 0.16, 250, (75, 150, 200)),
    ],
)
def test_cifar_schedules_are_the_published_ones(method, batch_size, peak, epochs, milestones):
    plan = cifar_plan(CIFAR, method, 50_000)
    steps, rate = 50_000 // batch_size, Schedule(plan)
    assert (plan.batch_size, plan.epochs) == (batch_size, epochs)
    assert float(rate(steps // 2)) == pytest.approx(peak / 2, rel=0.03)
    for passed, epoch in enumerate(milestones):
        assert float(rate(epoch * steps - 1)) == pytest.approx(peak * 0.2**passed)
        assert float(rate(epoch * steps)) == pytest.approx(peak * 0.2 ** (passed + 1))


def small_network():
    """Its names say the opposite of what each layer is."""
    layers = [bl.DenseRank1(3, name="batch_norm"), keras.layers.BatchNormalization(name="factors")]
    network = keras.Sequential([keras.Input((2,)), *layers])
    for weight in network.trainable_weights:
        weight.assign(np.full(weight.shape, 2.0))
    return network, *layers


def test_l2_covers_kernels_biases_and_normalisation_but_not_factors():
    (penalty,) = l2_penalties(small_network()[0], cifar_plan(CIFAR, "batch-ensemble", 50_000))
    assert float(penalty(None)) == pytest.approx(3e-4 * 2.0**2 * (2 * 3 + 4 * 3 + 2 * 3))


def test_fast_weights_move_at_their_own_rate():
    network, dense, norm = small_network()
    plan = Plan(epochs=1, steps_per_epoch=9, batch_size=1, learning_rate=0.1, momentum=0.0, fast_rate=0.5)
    weights = network.trainable_weights
    make_optimizer(network, plan).apply_gradients([(tf.ones(w.shape), w) for w in weights])
    for weight, step in (dense.kernel, 0.1), (norm.gamma, 0.1), (dense.factors, 0.05), (dense.bias, 0.05):
        np.testing.assert_allclose(weight.numpy(), 2 - step, rtol=1e-6)


def test_adamw_decays_kernels_alone():
    network, dense, _ = small_network()
    plan = Plan(epochs=1, steps_per_epoch=9, batch_size=1, learning_rate=0.1, weight_decay=0.5)
    weights = network.trainable_weights
    make_optimizer(network, plan).apply_gradients([(tf.zeros(w.shape), w) for w in weights])
    for weight in weights:
        np.testing.assert_allclose(weight.numpy(), 1.9 if weight is dense.kernel else 2, rtol=1e-6)


@pytest.mark.parametrize(("prior", "expected"), [("normal", 2), ("empirical-bayes", 2), ("tied", 1.9)])
def test_adamw_leaves_a_mean_to_its_prior_unless_that_is_tied_to_it(prior, expected):
    dense = bl.DenseFlipout(3, kernel_initializer=keras.initializers.Constant(2.0), prior=prior)
    dense.build((None, 2))
    plan = Plan(epochs=1, steps_per_epoch=9, batch_size=1, learning_rate=0.1, weight_decay=0.5)
    make_optimizer(dense, plan).apply_gradients([(tf.zeros(w.shape), w) for w in dense.trainable_weights])
    np.testing.assert_allclose(dense.kernel.numpy(), expected, rtol=1e-6)


def test_no_epoch_is_kept_from_before_the_kl_is_whole():
    plan = Plan(epochs=7, steps_per_epoch=10, batch_size=1, learning_rate=0.1, kl_annealing=0.5)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    keeper = KeepBest("val_nll", 2, first_epoch=plan.first_whole_kl_epoch)
    keeper.set_model(model)
    model.stop_training, stopped = False, []
    for epoch, value in enumerate([1, 2, 3, 5, 6, 7]):  # The ramp ends at step 35, in the fourth epoch.
        model.weights[1].assign([epoch])
        keeper.on_epoch_end(epoch, {"val_nll": value})
        stopped.append(model.stop_training)
    keeper.on_train_end()
    assert (stopped, model.weights[1].numpy()) == ([False] * 5 + [True], [3])


@pytest.mark.parametrize("seed", [None, 0, "generator"])
def test_members_start_apart_and_a_seed_repeats_their_starts(seed):
    def starts():
        own = keras.random.SeedGenerator(0) if seed == "generator" else seed
        layer = DenseMembers(2, kernel_initializer=keras.initializers.HeNormal(own), ensemble_size=3)
        layer.build((None, 2))
        return layer.kernel.numpy()

    assert len(np.unique(starts())) == 3 * 2 * 2
    assert np.array_equal(starts(), starts()) == (seed is not None)


def test_the_stream_reshuffles_each_pass_and_restarts_at_any_epoch():
    plan = Plan(epochs=3, steps_per_epoch=8, batch_size=5, learning_rate=1)

    def rows(count, **options):
        return np.stack([y for _, y in batches.training_batches(NUMBERS, plan, **options).take(count)])

    whole = rows(24, seed=1)
    passes = whole.reshape(6, 20)
    assert all(len(set(one)) == 20 for one in passes)
    assert len({tuple(one) for one in passes}) == 6
    np.testing.assert_array_equal(rows(8, seed=1, first_epoch=2), whole[16:])
    assert (rows(8, seed=2) != whole[:8]).any()


def test_augmentation_restarts_at_any_epoch_too():
    plan = Plan(epochs=2, steps_per_epoch=2, batch_size=4, learning_rate=1, crop_and_flip=True)
    copies = ArraySplit(
        np.tile(np.arange(36, dtype="float32").reshape(6, 6, 1), (8, 1, 1, 1)), np.zeros(8, "int32")
    )

    def images(count, first_epoch):
        stream = batches.training_batches(copies, plan, seed=1, first_epoch=first_epoch)
        return np.stack([x for x, _ in stream.take(count)])

    whole = images(4, first_epoch=0)
    np.testing.assert_array_equal(images(2, first_epoch=1), whole[2:])
    assert (whole[:2] != whole[2:]).any()


def test_filled_batches_weigh_each_row_once():
    filled = batches.filled(NUMBERS.dataset(5), 5)
    assert [spec.shape[0] for spec in filled.element_spec] == [5, 5, 5]
    _, y, weight = (np.concatenate(parts) for parts in zip(*filled, strict=True))
    np.testing.assert_array_equal(np.bincount(y, weight), np.ones(23))


def test_crop_and_flip_gives_every_shift_and_mirror_and_nothing_else():
    image = np.arange(1, 1 + 6 * 7 * 2, dtype="float32").reshape(6, 7, 2)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    expected = {
        padded[top : top + 6, left : left + 7][:, ::way].tobytes()
        for top, left, way in itertools.product(range(5), range(5), (1, -1))
    }
    got = batches.crop_and_flip(tf.constant(np.stack([image] * 1000)), tf.constant([0, 1]))
    assert {one.tobytes() for one in got.numpy()} == expected


def test_regression_noise_is_the_validation_error_of_a_plain_network(make_job, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 20)).astype("float32")
    np.savez(tmp_path / "table.npz", x=x[:, 1:], y=1000 + 50 * x[:, 1] + 10 * x[:, 0])
    job = make_job("deterministic", data=[str(tmp_path / "table.npz")], epochs=12)
    model = job.fit(job.wrap(job.network()))
    x, y = job.arrays("validation")
    predicted = model.predict(x, verbose=0)
    mean_square = np.mean((predicted["mean"] - y) ** 2)
    assert math.sqrt(mean_square) < 30
    np.testing.assert_allclose(predicted["variance"], mean_square, rtol=1e-3)
    assert mean_square == pytest.approx(min(model.history.history["val_mse"]), rel=1e-3)


def table(x, y):
    x, task = np.float32(x), "classification" if y.dtype.kind == "i" else "regression"
    rows = ArraySplit(x, np.int32(y) if task == "classification" else np.float32(y)[:, None])
    statistics = {"mean": x.mean(0), "scale": x.std(0) + 1e-9, "vocabularies": []}
    outputs = len(set(y)) if task == "classification" else 1
    return TableData(train=rows, validation=rows, task=task, num_outputs=outputs, statistics=statistics)


def test_a_table_needs_regularising_unless_its_signal_is_clear_and_curved():
    x, noise = np.split(np.random.default_rng(0).normal(size=(120, 3)), [2], 1)
    line, noise = x[:, 0], noise[:, 0]
    for y in 1000 + 50 * (line + 0.3 * noise), noise, 1 * (noise > 0), np.zeros(120):
        assert need_for_regularization(table(x, y)) > 0.8
    for y in line**2 + 0.1 * noise, np.digitize(line, [-0.7, 0, 0.7]):
        assert need_for_regularization(table(x, y)) < 0.25
    assert need_for_regularization(table(x[:10], noise[:10])) is None


def test_a_network_on_a_small_noisy_table_is_as_good_as_bayesian_ridge():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(2350, 10)))
    y = x @ random.normal(size=10) / 3 + 0.5 * random.normal(size=len(x))
    network = bl.estimators.BayesianRegressor("deterministic", random_state=0).fit(x[:350], y[:350])
    ours, ridge = (
        -stats.norm.logpdf(y[350:], *fitted.predict(x[350:], return_std=True)).mean()
        for fitted in (network, BayesianRidge().fit(x[:350], y[:350]))
    )
    assert ours < ridge + 0.1


def test_input_noise_follows_each_columns_units_and_vanishes_where_classes_overlap():
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    x = (random.normal(size=(200, 3)) + 8 * labels[:, None]) * [1, 100, 0]
    problem = table(x, labels)
    problem.train.x[0, 0] = np.nan
    small, large, constant = scales = noise_scales(problem)
    assert 0.2 < small < 8 / 4 and large == pytest.approx(100 * small, rel=0.1) and constant == 0
    assert max(noise_scales(table(x, random.permutation(labels)))[:1], default=0) < 0.01 * small
    assert noise_scales(table(x, x[:, 0])) == ()

    zeros = tf.data.Dataset.from_tensors((tf.zeros([2000, 3]), 0)).repeat(2)
    first, second = (noise for noise, _ in with_noise(zeros, scales, seed=1, first=0))
    np.testing.assert_allclose(np.std(first - second, 0), np.multiply(scales, 2**0.5), rtol=0.05)
    np.testing.assert_array_equal(next(iter(with_noise(zeros, scales, seed=1, first=1)))[0], second)


def test_a_later_epoch_is_kept_unless_it_is_clearly_worse_than_the_best():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    keeper = KeepBest("val_mse", ceiling=lambda lowest: 1.1 * lowest)
    keeper.set_model(model)
    for epoch, value in enumerate([2, 1, 1.3, 1.08, 1.15]):
        model.weights[1].assign([epoch])
        keeper.on_epoch_end(epoch, {"val_mse": value})
    keeper.on_train_end()
    assert model.weights[1].numpy() == [3]


def test_rounds_give_each_member_all_its_own_rows_in_each_pass_and_restart_at_any_epoch():
    plan = Plan(epochs=2, steps_per_epoch=4, batch_size=10, learning_rate=1)
    split = MemberRows(NUMBERS, np.arange(20).reshape(2, 10), 20)

    def rows(count, **options):
        return np.stack([y for _, y in rounds_in_memory(split, plan, 2, seed=1, **options).take(count)])

    whole = rows(4)
    passes = whole.reshape(2, 4, 2, 5).swapaxes(1, 2).reshape(2, 2, 20)  # From [pass, step, member, row].
    np.testing.assert_array_equal(np.sort(passes), np.tile(np.repeat(split.places, 2, 1), (2, 1, 1)))
    assert not np.array_equal(*passes)
    assert all(len(set(one[0, :10])) < 10 for one in passes)  # The repeats are mixed, not one after another.
    np.testing.assert_array_equal(rows(2, first_epoch=1), whole[2:])


def test_a_round_is_its_steps_one_after_another():
    x, y = np.split(np.random.default_rng(0).normal(size=(24, 3)).astype("float32"), [2], 1)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), dense]), bl.likelihoods.Gaussian(1.0))
    model.compile(keras.optimizers.SGD(0.3), steps_per_execution=3)
    stream = tf.data.Dataset.from_tensor_slices((x, y)).batch(12, drop_remainder=True).repeat()
    bl.set_num_examples(model, 24)
    history = model.fit(stream, steps_per_epoch=6, callbacks=[TrainInRounds()], verbose=0).history
    kernel, losses = np.zeros((2, 1)), []
    for inputs, targets in zip(np.split(x, 6), np.split(y, 6), strict=True):
        losses.append(-stats.norm.logpdf(targets, inputs @ kernel).mean())
        kernel -= 0.3 * inputs.T @ (inputs @ kernel - targets) / 4
    np.testing.assert_allclose(dense.kernel.numpy(), kernel, rtol=1e-4)
    assert history["loss"] == pytest.approx([np.mean(losses)], rel=1e-4)
