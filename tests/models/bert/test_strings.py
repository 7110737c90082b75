import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import bayesian_layers as bl

TEXTS, LABELS = ["good film", "a very bad film", "very good!", "bad cafe"], np.array([0, 1, 0, 1])
UNREADABLE = ["", " \t", "👍", "สวัสดี", "!!", "zebra!"]


@pytest.fixture(scope="module")
def model(toy):
    keras.utils.set_random_seed(0)
    model = bl.BayesianModel(bl.models.bert(toy, 2), "categorical")
    model.compile("adam")
    model.fit(TEXTS, LABELS, verbose=0)
    model.attach(bl.decisions.OpenSet(threshold=1.0, score="dempster_shafer"))  # No score is above it.
    return model


def test_strings_give_what_their_ids_do(model):
    expected = model.predict(bl.models.tokenizer_of(model)(TEXTS))["mean"]
    for texts in TEXTS, np.array(TEXTS), pd.Series(TEXTS), tf.data.Dataset.from_tensor_slices(TEXTS).batch(3):
        np.testing.assert_allclose(model.predict(texts)["mean"], expected, atol=1e-6)


@pytest.mark.parametrize("texts", [["good", np.nan], pd.Series(["good", None]), "good"])
def test_what_is_no_list_of_texts_is_refused(model, texts):
    with pytest.raises(ValueError, match=r"in row 1|one string"):
        model.predict(texts)


def test_a_loaded_model_serves_text_and_rejects_what_it_cannot_read(model, tmp_path):
    model.save(tmp_path / "model.keras")
    keras.models.load_model(tmp_path / "model.keras").export(tmp_path / "1")
    texts = [*TEXTS, "good 👍", *UNREADABLE]
    served = tf.saved_model.load(tmp_path / "1").signatures["text"](text=tf.constant(texts))
    for answers in model.predict(texts), served:
        np.testing.assert_array_equal(answers["unreadable"], [text in UNREADABLE for text in texts])
        np.testing.assert_array_equal(answers["label"] == -1, answers["unreadable"])
