"""Each kind of SavedModel loads through the C++ loader with XLA off, replays its warm-up, and answers."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.model.access import reader_of
from tests.machines.tf_serving import serve, warmup_requests

STORED = Path(__file__).parents[1] / "formats" / "1"
# Networks of our layers are served in `test_gpu.py`. These are the other ways to make draws.
NAMES = ("bert", "gp", "hmc", "laplace")


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_model_of_each_kind(name, tmp_path):
    model, path = keras.models.load_model(STORED / f"{name}.keras", compile=False), tmp_path / "1"
    with np.load(STORED / f"{name}.npz") as file:
        expected = dict(file)
    specs = tf.nest.flatten(reader_of(model).signature.serving_specs())
    x = {s.name: expected.pop(f"arr_{i}").astype(s.dtype.as_numpy_dtype) for i, s in enumerate(specs)}
    model.export(path)
    (served,) = serve(path, x)
    for key, values in expected.items():
        np.testing.assert_allclose(served[key], values, 1e-4, 1e-4, err_msg=key)
    if name == "bert":
        assert {one.model_spec.signature_name for one in warmup_requests(path)} == {"serving_default", "text"}
        texts = np.array(["a b", "b"], object)
        (served,) = serve(path, {"text": texts}, signature="text")
        ids = bl.models.tokenizer_of(model.network)(texts)
        np.testing.assert_allclose(served["mean"], model.predict(ids, verbose=0)["mean"], atol=1e-5)
