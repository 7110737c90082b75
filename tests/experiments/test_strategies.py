import json
import os
import socket
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.devices.strategies import make_strategy, training_scope
from bayesian_layers.experiments.running.run import run
from bayesian_layers.training.methods import METHODS


def assert_all_close(got, expected):
    """Of the float weights; the whole numbers are hashes of them."""
    for one, other in zip(got, expected, strict=True):
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=2e-3, atol=2e-4)


def scores(out):
    test = json.loads((out / "results.json").read_text())["methods"]["sngp"]["test"]
    return {name: test[name] for name in ("accuracy", "nll", "ece", "brier")}


def test_a_wide_resnet_on_two_replicas_matches_one_device_under_the_published_recipe(make_job):
    """Batches of 31 split unevenly."""
    flags, logs, weights = {"model": "wrn-10-1", "recipe": "cifar", "epochs": 1, "batch_size": 31}, [], []
    for name in "default", "mirrored":
        strategy = make_strategy(name)
        job = make_job("batch-ensemble", name, strategy=strategy, **flags)
        with training_scope(strategy, name):
            model = METHODS.get("batch-ensemble").train(job)
        logs.append([model.history.history[key] for key in ("loss", "nll", "val_nll")])
        weights.append(model.get_weights())
    assert strategy.num_replicas_in_sync == 2
    np.testing.assert_allclose(*logs, rtol=1e-3)
    assert_all_close(*weights)


def test_two_worker_processes_match_one_device(images, tmp_path, start, saved_weights):
    """SNGP draws no noise in training, and has a KL and a precision. Batches of 15 split unevenly."""
    one, two = tmp_path / "one", tmp_path / "two"
    run(Settings(data=[images], method=["sngp"], epochs=2, batch_size=15, out=str(one)), scores_only=True)
    flags = ["--data", images, "--method", "sngp", "--epochs", "2", "--batch-size", "15", "--out", str(two)]
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = [
        start(
            ["run", *flags, "--strategy", "multi-worker"],
            environment=direct
            | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}})},
        )
        for i in range(2)
    ]
    for worker in workers:
        status, output = worker.wait()
        assert status == 0, output
    assert_all_close(saved_weights(two / "sngp"), saved_weights(one / "sngp"))
    assert scores(two) == pytest.approx(scores(one), abs=1e-3)


@pytest.fixture
def tpu(monkeypatch):
    """Stand-ins for all that would reach a TPU or a metadata server. The strategy is two CPU replicas."""
    calls = mock.Mock()

    class Strategy(tf.distribute.MirroredStrategy):
        def __init__(self, resolver):
            calls.strategy(resolver)
            super().__init__(["CPU:0", "CPU:1"], cross_device_ops=tf.distribute.ReductionToOneDevice())

    calls.resolver.return_value = "resolver"
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", Strategy)
    return calls


def test_the_tpu_is_set_up_in_order_and_gets_static_bfloat16_steps(tpu, images, tmp_path):
    flags = ["--data", images, "--method", "mcd-gp", "--epochs", "1", "--batch-size", "16"]
    with mock.patch.object(bl.BayesianModel, "fit", autospec=True, side_effect=bl.BayesianModel.fit) as fit:
        assert main(["run", *flags, "--strategy", "tpu", "--tpu", "pod", "--out", str(tmp_path)]) == 0
    call = mock.call
    steps = [call.connect("resolver"), call.initialize("resolver"), call.strategy("resolver")]
    assert tpu.mock_calls == [call.resolver(tpu="pod"), *steps]
    (model, stream), options = fit.call_args
    specs = tf.nest.flatten([stream.element_spec, options["validation_data"].element_spec])
    assert all(spec.shape.is_fully_defined() for spec in specs)
    assert model.steps_per_execution == options["steps_per_epoch"] == model.optimizer.iterations.numpy() > 1
    *_, hidden, _, head = model.network.layers
    assert (hidden.compute_dtype, hidden.variable_dtype, head.compute_dtype) == (
        "bfloat16",
        "float32",
        "float32",
    )
    assert keras.config.dtype_policy().name == "float32"


def test_a_missing_tpu_is_explained(tpu):
    tpu.initialize.side_effect = tf.errors.NotFoundError(None, None, "No devices")
    with pytest.raises(RunError, match=r"no TPU at 'local' \(No devices\).*tensorflow-tpu"):
        make_strategy("tpu")
