"""Every layer is a drop-in Keras layer."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._draws.noise import Draw
from bayesian_layers._draws.sampling import call_in_draw
from tests.layers.layer_cases import CASES, COMPILED, DISTINCT, inputs_for


def test_every_public_layer_has_a_case():
    public = [getattr(bl, name) for name in bl.layers.__all__]
    layers = {c for c in public if isinstance(c, type) and not issubclass(c, keras.Model)}
    made = {type(part) for make, _ in CASES.values() for part in make()._flatten_layers()}
    assert layers <= made


@pytest.mark.parametrize("name", CASES)
def test_any_batch_size(name):
    layer = CASES[name][0]()
    for rows in (19, 1, 0):
        x = inputs_for(name, rows)
        outputs = layer(x, training=bool(rows))
        assert outputs.shape == layer.compute_output_shape(x.shape)
        assert np.isfinite(outputs).all()


@pytest.mark.parametrize(
    ("name", "policy"),
    [*((name, "mixed_float16") for name in CASES), *((name, "mixed_bfloat16") for name in COMPILED)],
)
def test_mixed_precision(name, policy):
    keras.config.set_dtype_policy(policy)
    layer = CASES[name][0]()
    bl.set_num_examples(layer, 50)
    with tf.GradientTape() as tape:
        outputs = layer(inputs_for(name, 7), training=True)
        loss = tf.reduce_mean(tf.cast(outputs, tf.float32) ** 2) + sum(layer.losses)
    assert outputs.dtype == policy.removeprefix("mixed_")
    assert all(term.dtype == tf.float32 for term in layer.losses)
    for gradient in tape.gradient(loss, layer.trainable_weights):
        assert np.isfinite(tf.convert_to_tensor(gradient)).all()


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [CASES[name][0]() for name in COMPILED]

    def call(self, inputs):
        return join([part(x) for part, x in zip(self.parts, inputs, strict=True)])


def join(outputs):
    flat = [keras.ops.reshape(y, (-1, int(np.prod(y.shape[1:])))) for y in outputs]
    return keras.ops.concatenate(flat, -1)


def functional(names=tuple(DISTINCT), wrap=lambda layer, x: layer):
    """The layers side by side, so that one compilation tests them all."""
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in all_inputs(1, names)]
    outputs = [wrap(CASES[name][0](), x)(x) for name, x in zip(names, inputs, strict=True)]
    return keras.Model(inputs, join(outputs))


def in_sequential(layer, x):
    return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), layer])


def all_inputs(rows, names=tuple(DISTINCT)):
    return tuple(inputs_for(name, rows) for name in names)


def assert_all_weights_train(model, names, **options):
    x = all_inputs(8, names)
    y = np.ones(model(x).shape, "float32")
    before = [weight.numpy() for weight in model.trainable_weights]
    model.compile(keras.optimizers.SGD(0.5), "mse", **options)
    model.optimizer.build(model.trainable_variables)  # Or Keras would trace the step twice.
    model.fit(x, y, batch_size=4, verbose=0)
    after = model.trainable_weights
    assert [w.path for w, old in zip(after, before, strict=True) if np.array_equal(w.numpy(), old)] == []
    assert all(np.isfinite(weight.numpy()).all() for weight in after)


def test_trains_in_a_subclassed_model_under_xla():
    assert_all_weights_train(Subclassed(), COMPILED, jit_compile=True)


@pytest.mark.newest_only
def test_trains_in_sequential_and_functional_models_on_two_replicas(two_replicas):
    with two_replicas.scope():
        assert_all_weights_train(functional(COMPILED, in_sequential), COMPILED)


RELOAD = """
import json, sys, keras, numpy as np, bayesian_layers
network = keras.models.load_model(sys.argv[1] + "/network.keras", safe_mode=True)
x = list(np.load(sys.argv[1] + "/x.npz").values())
own = [layer for layer in network.layers if type(layer).__module__.startswith("bayesian_layers")]
found = {"config": [layer.get_config() for layer in own], "losses": float(sum(network.losses))}
print(json.dumps({**found, "outputs": network(x).numpy().tolist()}))
"""


def test_a_new_process_gets_the_same_config_kl_and_seeded_outputs(tmp_path):
    network, x = functional(), all_inputs(3)
    network.save(tmp_path / "network.keras")
    np.savez(tmp_path / "x.npz", *x)
    run = subprocess.run([sys.executable, "-c", RELOAD, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    own = [layer for layer in network.layers if type(layer).__module__.startswith("bayesian_layers")]
    assert found["config"] == json.loads(json.dumps([layer.get_config() for layer in own]))
    assert {config.get("bound") for config in found["config"]} == {None, 0.7}
    assert found["losses"] == pytest.approx(float(sum(network.losses)), rel=1e-6)
    np.testing.assert_allclose(found["outputs"], network(x), atol=1e-6)


@pytest.mark.newest_only
def test_a_draw_is_the_same_function_in_a_plain_loop_for_any_batch_and_under_xla():
    x = all_inputs(6, COMPILED)
    model = bl.BayesianModel(functional(COMPILED), bl.likelihoods.Gaussian(1.0), samples=6)
    model.fit_posterior(x)
    before = [variable.numpy() for variable in model.variables]
    draws = model.predictive(x).draws.numpy()
    by_plain_loop = [call_in_draw(model.network, x, Draw(tf.constant(0), tf.constant(s))) for s in range(6)]
    np.testing.assert_allclose(draws, np.stack(by_plain_loop, 1), atol=1e-5)
    backwards = model.predictive(tuple(part[::-1] for part in x), batch_size=1).draws.numpy()
    np.testing.assert_allclose(backwards[::-1], draws, atol=1e-5)
    model.compile(jit_compile=True)
    np.testing.assert_allclose(model.predictive(x).draws, draws, atol=1e-4)
    assert all(np.array_equal(v.numpy(), old) for v, old in zip(model.variables, before, strict=False))
