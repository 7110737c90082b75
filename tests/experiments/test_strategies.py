import json
import os
import socket

import numpy as np
import pytest

from bayesian_layers.experiments.config import Settings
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
