from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.inference import IVON

RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(5, size=(16, 3)), np.arange(16) % 3
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def stock_network():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [
        layers.Embedding(6, 2),
        layers.Flatten(),
        layers.Dense(3, use_bias=False),
        layers.Dense(3, trainable=False),
    ]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *body])


def fit(model, epochs=2, **options):
    model.fit(TOKENS, LABELS, batch_size=8, epochs=epochs, shuffle=False, verbose=0, **options)
    return model


def test_it_finds_the_mean_field_posterior_of_a_linear_regression(linear):
    """That has the exact mean, and the diagonal of the exact precision."""
    model, rate = linear.model(copies=100), keras.optimizers.schedules.CosineDecay(0.2, 800)
    optimizer = IVON(rate, num_examples=linear.rows, prior_scale=linear.prior_scale, temperature=0.5)
    model.compile(optimizer, steps_per_execution=100, jit_compile=False)
    batches = tf.data.Dataset.from_tensors((linear.x, linear.targets(100))).repeat(800)
    model.fit(batches, shuffle=False, verbose=0)
    draws = linear.weight_draws(optimizer.posterior(model), samples=64)
    deviations = np.sqrt(0.5 / np.diag(np.linalg.inv(linear.covariance)))
    np.testing.assert_allclose((draws.mean(0) - linear.mean) / deviations, 0, atol=0.06)
    np.testing.assert_allclose(np.cov((draws / deviations).T), np.eye(3), atol=0.1)
    np.testing.assert_allclose(model.network.get_weights()[1], linear.mean[2], atol=0.3 * deviations[2])


def test_the_steps_of_a_hand_written_loop_follow_the_equations():
    weight, curvatures = keras.Variable(RNG.normal(size=40), dtype="float64"), np.linspace(0.1, 3, 40)
    optimizer = IVON(num_examples=20, beta_2=0.9, clip_radius=100.0)
    m, h, average, decay, temperature = np.float64(weight.numpy()), 0.5, 0.0, 1 / 9 / 20, 0.006 * 20 / 40
    for step in range(1, 6):
        theta, variance = np.float64(weight.numpy()), temperature / (20 * (h + decay))
        np.testing.assert_allclose((theta - m) ** 2, variance * (step > 1), rtol=1e-3)
        g = curvatures * theta
        optimizer.apply([tf.constant(g)], [weight])
        estimate, average = (g - average) * np.sign(theta - m) / variance**0.5, 0.9 * average + 0.1 * g
        if step > 1:
            h = 0.9 * h + 0.1 * estimate + 0.01 * (h - estimate) ** 2 / (2 * (h + decay))
        rate = 0.8 / (1 + step / 100)
        m = m - rate * (0.5 + decay) * (average / (1 - 0.9**step) + decay * m) / (h + decay + 0.03)
    optimizer.finalize_variable_values([weight])
    np.testing.assert_allclose(weight, m, atol=1e-4)


def test_xla_two_replicas_and_a_resumed_run_all_end_in_one_posterior(two_replicas, tmp_path):
    def moments(network):
        stored = network.optimizer.posterior(network, likelihood="categorical").network
        return np.concatenate([np.ravel(part) for part in (*stored.stacks, *stored.scales)])

    def compiled(**options):
        network = stock_network()
        network.compile(IVON(num_examples=16, seed=3, beta_2=0.95), LOSS, **options)
        return network

    saving = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    expected = moments(fit(compiled(), callbacks=[saving]))
    assert np.ptp(expected[-18:]) > 1e-3  # The last kernel's deviations have moved apart.
    np.testing.assert_allclose(moments(keras.models.load_model(tmp_path / "2.keras")), expected, atol=1e-5)
    np.testing.assert_allclose(
        moments(fit(keras.models.load_model(tmp_path / "1.keras"), 1)), expected, atol=1e-5
    )
    np.testing.assert_allclose(moments(fit(compiled(jit_compile=True))), expected, atol=1e-4)
    with two_replicas.scope():
        network = compiled()
    np.testing.assert_allclose(moments(fit(network)), expected, atol=1e-4)
    for weight in network.trainable_weights:
        np.testing.assert_array_equal(*two_replicas.experimental_local_results(weight.value))


def test_under_mixed_precision_the_posterior_without_noise_is_the_trained_network():
    keras.config.set_dtype_policy("mixed_float16")
    model, optimizer = bl.BayesianModel(stock_network(), "categorical"), IVON(num_examples=16)
    model.compile(optimizer)
    with pytest.raises(ValueError, match="this optimizer has trained"):
        optimizer.posterior(model)
    posterior = optimizer.posterior(fit(model))
    assert len(posterior.network.scales) == 2  # The frozen layer has none.
    bl.set_stochastic(posterior, False)
    np.testing.assert_allclose(posterior.predictive(TOKENS).mean, model.predictive(TOKENS).mean, atol=1e-3)
    with pytest.raises(ValueError, match="this optimizer has trained"):
        optimizer.posterior(stock_network(), likelihood="categorical")


@pytest.mark.parametrize(("wrapped", "steps_per_execution"), [(False, 1), (False, 2), (True, 1)])
def test_nothing_but_a_training_step_sees_a_draw(wrapped, steps_per_execution, tmp_path):
    """At a rate of 0 the means stay where they start, so any other value is a draw."""
    network, optimizer = stock_network(), IVON(0.0, num_examples=16, temperature=1.0)
    model = bl.BayesianModel(network, "categorical") if wrapped else network
    model.compile(optimizer, None if wrapped else LOSS, steps_per_execution=steps_per_execution)
    means, seen = network.get_weights(), []
    callbacks = [
        keras.callbacks.EarlyStopping("loss", patience=3, restore_best_weights=True, start_from_epoch=1),
        keras.callbacks.ModelCheckpoint(tmp_path / "step.keras", save_freq=4),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: seen.append(network.get_weights())
        ),
    ]
    for _ in range(2):
        history = model.fit(
            TOKENS, LABELS, 8, 3, verbose=0, callbacks=callbacks, validation_data=(TOKENS, LABELS)
        ).history
        seen.append(network.get_weights())
        np.testing.assert_allclose(history["val_loss"], LOSS(LABELS, network(TOKENS)), rtol=1e-5)
        assert np.ptp(history["loss"]) > 1e-3  # Training does meet draws.
    model.train_on_batch(TOKENS[:8], LABELS[:8])
    seen += [network.get_weights(), keras.models.load_model(tmp_path / "step.keras").get_weights()]
    for weights in seen:
        for found, mean in zip(weights, means, strict=False):
            np.testing.assert_allclose(found, mean, atol=1e-5)
    if not wrapped:
        model.compile(keras.optimizers.SGD(0.0), LOSS)
        assert np.ptp(fit(model).history.history["loss"]) == 0


def test_a_run_that_was_stored_in_training_keeps_its_prior_and_temperature():
    stored = Path(__file__).parents[1] / "formats/0.2/ivon-in-training.keras"
    config = keras.models.load_model(stored).optimizer.get_config()
    assert (config["prior_scale"], config["temperature"]) == (1, 1)
    assert "learning_rate" not in IVON.from_config(IVON(num_examples=3).get_config()).get_config()
