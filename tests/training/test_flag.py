import dataclasses

import keras
import numpy as np

from bayesian_layers.data import read_frame
from bayesian_layers.training import TrainingOptions, train
from bayesian_layers.training.flag import attach_flag


def test_a_tables_flag_is_raised_far_from_the_data_where_the_network_is_surest(tmp_path):
    x = np.random.default_rng(0).normal(size=(1200, 6)).astype("float32")
    dataset = read_frame(x[:900], np.int32(x[:900, 0] > 0), class_names=["a", "b"])
    model = train("deterministic", dataset, TrainingOptions(epochs=5)).model
    attach_flag(model, dataclasses.replace(dataset, test=dataset.validation), 0.1, own_score="confidence")
    near, far = (model.predict(rows, verbose=0) for rows in (x[900:], x[900:] + 5))
    assert far["confidence"].mean() > near["confidence"].mean()
    assert near["is_ood"].mean() < 0.2 and far["is_ood"].mean() > 0.5
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras").predict(x[900:] + 5, verbose=0)
    np.testing.assert_array_equal(again["ood_score"], far["ood_score"])
