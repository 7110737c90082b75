"""The optimiser, the batches and the best epoch."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import bayesian_layers as bl
from bayesian_layers.data import ArrayRows, Dataset, Schema
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.model.best_epoch import Validator
from bayesian_layers.training.cifar import published_settings
from bayesian_layers.training.loop import batches
from bayesian_layers.training.loop.compiled_steps import CompiledSteps
from bayesian_layers.training.loop.fit import keep_best
from bayesian_layers.training.loop.optimizers import l2_penalties, make_optimizer
from bayesian_layers.training.plan import Plan

NUMBERS = ArrayRows(np.arange(23, dtype="float32")[:, None], np.arange(23, dtype="int32"))


def of_rows(rows):
    return Dataset(schema=Schema("numeric", rows.x.shape[1:]), train=rows, validation=rows)


def small_network():
    """Its names say the opposite of what each layer is."""
    layers = [bl.DenseRank1(3, name="batch_norm"), keras.layers.BatchNormalization(name="factors")]
    network = keras.Sequential([keras.Input((2,)), *layers])
    for weight in network.trainable_weights:
        weight.assign(np.full(weight.shape, 2.0))
    return network, *layers


def test_l2_covers_kernels_biases_and_normalisation_but_not_factors():
    (penalty,) = l2_penalties(small_network()[0], Plan(**published_settings("batch-ensemble", 4)))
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


class Scripted(Validator):
    def losses(self, model, logs):
        return np.array(logs["losses"], float, ndmin=1)

    def variables(self, model):
        return model.weights[1:]


@pytest.mark.parametrize(
    ("plan", "losses", "kept", "epochs_run"),
    [
        (Plan(patience=2), [3, 4, 1, 2, 2, 0], [2, 2], 5),
        (Plan(tolerance=0.1), [2, 1, 1.3, 1.08, 1.15], [3, 3], 5),
        # The KL is whole from the fourth epoch on.
        (Plan(epochs=7, kl_annealing=0.5, patience=2), [1, 2, 3, 5, 6, 7, 0], [3, 3], 6),
        (Plan(patience=2), [[3, 3], [1, 4], [2, 2], [2, 3], [2, 3], [0, 0]], [1, 2], 5),
    ],
)
def test_each_group_ends_with_its_best_epoch(plan, losses, kept, epochs_run):
    model, state = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]), None
    model.stop_training = False
    for epoch, loss in enumerate(losses):
        keeper = keep_best(Scripted(), plan)  # As if the run were resumed after every epoch.
        keeper.set_model(model)
        if state:
            keeper.set_state(state)
        model.weights[1].assign([epoch, epoch])
        keeper.on_epoch_end(epoch, {"losses": loss})
        state = keeper.get_state()
        if model.stop_training:
            break
    keeper.on_train_end()
    assert (model.weights[1].numpy().tolist(), epoch + 1) == (kept, epochs_run)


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
    plan = Plan(epochs=3, steps_per_epoch=8, batch_size=5)

    def rows(count, **options):
        stream = batches.training_batches(of_rows(NUMBERS.take(np.arange(20))), plan, **options)
        assert stream.cardinality() == tf.data.INFINITE_CARDINALITY
        assert stream.element_spec[0].shape.is_fully_defined()
        return np.stack([y for _, y in stream.take(count)])

    whole = rows(24, seed=1)
    passes = whole.reshape(6, 20)
    assert all(len(set(one)) == 20 for one in passes)
    assert len({tuple(one) for one in passes}) == 6
    np.testing.assert_array_equal(rows(8, seed=1, first_epoch=2), whole[16:])
    np.testing.assert_array_equal(rows(6, seed=1, joined=4), passes)
    assert (rows(8, seed=2) != whole[:8]).any()


def test_augmentation_restarts_at_any_epoch_too():
    plan = Plan(epochs=2, steps_per_epoch=2, batch_size=4, learning_rate=1, crop_and_flip=True)
    copies = ArrayRows(
        np.tile(np.arange(36, dtype="float32").reshape(6, 6, 1), (8, 1, 1, 1)), np.zeros(8, "int32")
    )

    def images(count, first_epoch):
        stream = batches.training_batches(of_rows(copies), plan, seed=1, first_epoch=first_epoch)
        return np.stack([x for x, _ in stream.take(count)])

    whole = images(4, first_epoch=0)
    np.testing.assert_array_equal(images(2, first_epoch=1), whole[2:])
    assert (whole[:2] != whole[2:]).any()


def test_input_noise_has_each_columns_scale_and_restarts_at_any_epoch():
    zeros = of_rows(ArrayRows(np.zeros((2000, 3), "float32"), np.zeros(2000, "int32")))
    plan = Plan(epochs=2, batch_size=2000, input_noise=(1.0, 100.0, 0.0))
    first, second = (x for x, _ in batches.training_batches(zeros, plan, seed=1).take(2))
    np.testing.assert_allclose(np.std(first - second, 0), np.multiply(plan.input_noise, 2**0.5), rtol=0.05)
    resumed, _ = next(iter(batches.training_batches(zeros, plan, seed=1, first_epoch=1)))
    np.testing.assert_array_equal(resumed, second)


@pytest.mark.parametrize("weight", [None, np.linspace(1, 2, 23, dtype="float32")])
def test_padded_batches_give_each_row_its_weight_once(weight):
    rows = ArrayRows(NUMBERS.x, NUMBERS.y, weight)
    padded = batches.ordered_batches(of_rows(rows), "train", Plan(batch_size=5), padded=True)
    assert [spec.shape[0] for spec in padded.element_spec] == [5, 5, 5]
    _, y, found = (np.concatenate(parts) for parts in zip(*padded, strict=True))
    np.testing.assert_array_equal(np.bincount(y, found), np.ones(23) if weight is None else weight)


def test_crop_and_flip_gives_every_shift_and_mirror_and_nothing_else():
    image = np.arange(1, 1 + 6 * 7 * 2, dtype="float32").reshape(6, 7, 2)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    expected = {
        padded[top : top + 6, left : left + 7][:, ::way].tobytes()
        for top, left, way in itertools.product(range(5), range(5), (1, -1))
    }
    got = batches.crop_and_flip(tf.constant(np.stack([image] * 1000)), tf.constant([0, 1]))
    assert {one.tobytes() for one in got.numpy()} == expected


def test_each_member_gets_all_its_own_rows_in_each_pass_and_restart_at_any_epoch():
    plan = Plan(epochs=2, steps_per_epoch=4, batch_size=10, learning_rate=1)
    own = np.arange(20).reshape(2, 10)

    def rows(count, **options):
        stream = batches.training_batches(
            of_rows(NUMBERS), plan, seed=1, joined=2, member_rows=own, **options
        )
        return np.stack([y for _, y in stream.take(count)])

    whole = rows(4)
    passes = whole.reshape(2, 4, 2, 5).swapaxes(1, 2).reshape(2, 2, 20)  # From [pass, step, member, row].
    np.testing.assert_array_equal(np.sort(passes), np.tile(np.repeat(own, 2, 1), (2, 1, 1)))
    assert not np.array_equal(*passes)
    assert all(len(set(one[0, :10])) < 10 for one in passes)  # The repeats are mixed, not one after another.
    np.testing.assert_array_equal(rows(2, first_epoch=1), whole[2:])


def test_compiled_steps_are_those_steps_one_after_another():
    x, y = np.split(np.random.default_rng(0).normal(size=(24, 3)).astype("float32"), [2], 1)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), dense]), bl.likelihoods.Gaussian(1.0))
    model.compile(keras.optimizers.SGD(0.3), steps_per_execution=3)
    stream = tf.data.Dataset.from_tensor_slices((x, y)).batch(12, drop_remainder=True).repeat()
    bl.set_num_examples(model, 24)
    history = model.fit(stream, steps_per_epoch=6, callbacks=[CompiledSteps()], verbose=0).history
    kernel, losses = np.zeros((2, 1)), []
    for inputs, targets in zip(np.split(x, 6), np.split(y, 6), strict=True):
        losses.append(-stats.norm.logpdf(targets, inputs @ kernel).mean())
        kernel -= 0.3 * inputs.T @ (inputs @ kernel - targets) / 4
    np.testing.assert_allclose(dense.kernel.numpy(), kernel, rtol=1e-4)
    assert history["loss"] == pytest.approx([np.mean(losses)], rel=1e-4)
