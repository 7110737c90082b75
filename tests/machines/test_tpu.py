"""The cases of `check-device`, and the command, on the stand-in for a TPU."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.devices import cases, check
from bayesian_layers.experiments.devices.strategies import make_strategy
from bayesian_layers.layers.member_layers import DenseMembers
from tests.machines.combining import as_outputs, layers_together
from tests.machines.tf_serving import graph_of, serve

ALL = cases.all_cases()
LIKELIHOODS = [
    f"likelihood:{name}" for name in ("heteroscedastic-categorical", "negative-binomial", "quantiles")
]
CASES = {
    "layers": layers_together(),
    "likelihoods": as_outputs({name: ALL[name] for name in LIKELIHOODS}),
    **{name: ALL[name] for name in ("training:ivon", "training:metrics-of-classes", "bert:mcd-gp")},
    "wide_resnet:rank1-cauchy": ALL["wide_resnet:rank1-cauchy"],
}


@pytest.mark.parametrize("name", CASES)
def test_trains_and_validates_on_a_dynamic_batch_in_bfloat16(name, tpu):
    model, faults = check.train(CASES[name], make_strategy("tpu"), "tpu")
    assert faults == [] and isinstance(model.distribute_strategy, tf.distribute.TPUStrategy)
    names = {"wrapper" if name == "training:ivon" else "train_step", "test_step"}  # IVON wraps the step.
    steps = [step for step in tpu.steps if step.name in names]
    assert {step.name for step in steps} == names
    assert all(step.is_dynamic for step in steps)
    assert keras.config.dtype_policy().name == "float32"


def test_every_public_layer_has_a_case():
    kinds = {name: getattr(bl, name) for name in bl.__all__}
    layers = {
        name for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, keras.Layer)
    }
    missing = layers - {"BayesianModel"} - {name.partition(":")[0] for name in cases.layer_cases()}
    assert not missing, "Add them to experiments/devices/cases.py"


def test_a_dynamic_batch_trains_the_same_weights_as_one_device_without_xla(tpu):
    """For the layers that tell rows apart by their place. Both cores get the same rows, so sums are exact."""

    def trained(x, y):
        keras.utils.set_random_seed(0)
        hidden = [
            bl.distance.PenaltyPoint(),
            bl.DenseBatchEnsemble(4, "tanh", ensemble_size=2),
            bl.DenseLoRAEnsemble(4, "tanh", ensemble_size=2, rank=2, spread=1.0),
            DenseMembers(4, "tanh", ensemble_size=2),
        ]
        network = keras.Sequential([keras.Input((4,)), *hidden, bl.distance.DUQ(3, length_scale=1.0, seed=0)])
        if start:
            network.set_weights(start)
        start[:] = network.get_weights()
        model = bl.BayesianModel(network, "duq")
        model.compile(keras.optimizers.SGD(0.1), penalties=[bl.distance.DUQTraining()], steps_per_execution=2)
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        return network.get_weights()

    start, rows = [], [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 4, 5, 6]
    x, y = (part[rows] for part in ALL["DUQ"].batch(7))
    expected = trained(x, y)
    with make_strategy("tpu").scope():
        found = trained(x, y)
    assert tpu.steps[0].is_dynamic and not np.allclose(expected[0], start[0], atol=1e-3)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.cast(tf.sin(tf.cast(x, tf.float64)), x.dtype), "float64"),
        (lambda x: tf.concat(tf.split(x, 2), 0), "[Ss]plit"),
    ],
    ids=["float64", "a split of the batch"],
)
def test_the_stand_in_refuses_what_a_tpu_does(function, message, tpu):
    strategy = make_strategy("tpu")

    @tf.function(input_signature=[tf.TensorSpec([None, 2])], autograph=False)
    def step(x):
        return strategy.run(function, (x,))

    with pytest.raises((TypeError, tf.errors.InvalidArgumentError), match=message):
        step(tf.ones([4, 2]))


def test_check_device_compares_with_the_cpu_and_reports_each_case(tpu, monkeypatch, capsys):
    def unlike_the_cpu(x):  # These normals differ with and without XLA.
        return x + tf.cast(tf.random.stateless_normal([cases.CLASSES], [0, 0]), x.dtype)

    def planted():
        head = keras.layers.Dense(cases.CLASSES)
        return keras.Sequential([keras.Input((4,)), head, keras.layers.Lambda(unlike_the_cpu)])

    chosen = {"good": ALL["MCDropout"], "unlike": cases.Case(planted), "broken": cases.Case(lambda: 1 / 0)}
    monkeypatch.setattr(check, "all_cases", lambda: chosen)
    assert main(["check-device", "--strategy", "tpu"]) == 1
    first, good, unlike, broken, last = capsys.readouterr().out.splitlines()
    assert first.endswith("2 replica(s); accelerators: TPU") and good == "ok    good"
    assert unlike.startswith("FAIL  unlike: its mean is") and broken.startswith("FAIL  broken: ZeroDivision")
    assert last == "1 passed, 2 failed"
    with pytest.raises(RunError, match="got absent"):
        check.main(only=["absent"])


@pytest.fixture
def images(tmp_path):
    generator, path = np.random.default_rng(0), tmp_path / "images.npz"
    np.savez(path, image=generator.integers(0, 255, (70, 4, 4, 1), dtype=np.uint8), label=np.arange(70) % 3)
    return str(path)


def test_the_command_sets_the_tpu_up_in_order_and_trains_at_static_shapes(tpu, images, tmp_path):
    method = "mcd-gp"
    flags = ["--data", images, "--method", method, "--epochs", "2", "--batch-size", "16", "--samples", "2"]
    assert main(["run", *flags, "--strategy", "tpu", "--tpu", "pod", "--out", str(tmp_path / "run")]) == 0
    calls, resolver = tpu.calls.mock_calls, tpu.calls.strategy.call_args.args[0]
    later = [getattr(mock.call, name)(resolver) for name in ("connect", "initialize", "strategy")]
    assert calls == [mock.call.resolver(tpu="pod"), *later]
    training = [step for step in tpu.steps if step.name == "train_step"]
    assert training and not any(step.is_dynamic for step in training)
    assert all(tf.bfloat16 in step.dtypes for step in training)
    path = tmp_path / "run" / method / "serving" / "1"
    (name,) = graph_of(path).signature_def["serving_default"].inputs
    (served,) = serve(path, {name: np.load(images)["image"][:5]})
    assert served["prediction"].tolist() == [b"%d" % place for place in served["mean"].argmax(1)]


def test_a_missing_tpu_is_explained(tpu):
    tpu.calls.initialize.side_effect = tf.errors.NotFoundError(None, None, "No devices")
    with pytest.raises(RunError, match=r"no TPU at 'local' \(No devices\).*tensorflow-tpu"):
        make_strategy("tpu")
