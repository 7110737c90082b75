"""Another Keras backend is refused at import, in one line."""

import importlib
import os
import subprocess
import sys

import keras
import pytest

import bayesian_layers as bl

MESSAGE = "needs Keras's TensorFlow backend, but Keras is set to 'jax'. Set KERAS_BACKEND=tensorflow"


def test_a_backend_that_keras_has_loaded(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(ImportError, match=MESSAGE):
        importlib.reload(bl)


def test_the_environment_variable_whether_or_not_jax_is_installed():
    command, environment = [sys.executable, "-c", "import bayesian_layers"], {"KERAS_BACKEND": "jax"}
    errors = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True).stderr
    assert MESSAGE in errors.splitlines()[-1] and errors.count("Traceback") == 1
