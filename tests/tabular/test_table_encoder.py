"""The table layer against the same arithmetic in NumPy."""

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers.tabular.encoder import TableEncoder


def test_encoding_matches_numpy_after_reloading(tmp_path):
    inputs = {
        "numbers": keras.Input((2,), name="numbers"),
        "categories": keras.Input((1,), dtype="string", name="categories"),
    }
    layer = TableEncoder(
        mean=[10, 19000], scale=[2, 50], flagged=[0], cycles=[[1, 7]], vocabularies=[["", "é"]]
    )
    keras.Model(inputs, layer(inputs)).save(tmp_path / "a.keras")
    model = keras.models.load_model(tmp_path / "a.keras")
    x = {
        "numbers": np.array([[14, 19001], [np.nan, 18950], [9, np.nan]], np.float32),
        "categories": tf.constant([["é"], [""], ["new"]]),
    }
    a, b = 2 * np.pi * np.array([19001, 18950]) / 7
    expected = [
        [2, 0.02, 0, np.sin(a), np.cos(a), 0, 1],
        [0, -1, 1, np.sin(b), np.cos(b), 1, 0],
        [-0.5, 0, 0, 0, 0, 0, 0],
    ]
    assert model.output_shape == (None, 7)
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)
