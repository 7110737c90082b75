"""`compare` against SciPy's paired test and scikit-learn's metrics, for every form of a version."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from sklearn.metrics import log_loss

import bayesian_layers as bl
from bayesian_layers.evaluation import compare, evaluate

BOUNDS = ["difference", "lower", "upper"]


def answers(logits):
    return {"mean": scipy.special.softmax(logits, -1)}


def test_a_difference_that_two_intervals_hide_is_found_as_a_paired_t_test_finds_it(linear_model, line):
    x, y = (part[:1500] for part in line)
    old, new = (linear_model([[[slope]]], bl.likelihoods.Gaussian(1.5)) for slope in (1.7, 1.8))
    table, before, after = compare(old, new, x, y), evaluate(old, x, y).test, evaluate(new, x, y).test
    assert set(table.index) == set(before)
    np.testing.assert_allclose(table["old"], [before[name].value for name in table.index], 1e-5)
    np.testing.assert_allclose(table["new"] - table["old"], table["difference"], atol=1e-12)
    test = scipy.stats.ttest_rel(*(-scipy.stats.norm(s * x[:, 0], 1.5).logpdf(y) for s in (1.8, 1.7)))
    low, high = test.confidence_interval()
    np.testing.assert_allclose(
        table.loc["nll", BOUNDS], [(low + high) / 2, low, high], atol=(high - low) / 10
    )
    assert table.loc["nll", "upper"] < 0 < after["nll"].high - before["nll"].low
    assert not compare(old, old, x[:50], y[:50], resamples=5)[BOUNDS].any(axis=None)


def test_weights_and_data_sets(linear_model, classes):
    x, y, weight = classes[0][:120], classes[1][:120], np.arange(120.0) % 4
    old, new = (linear_model([scale * np.eye(4)], "categorical") for scale in (2, 1))
    table = compare(old, new, x, y, sample_weight=weight, resamples=20)
    expected = [log_loss(y, answers(s * x.astype(float))["mean"], sample_weight=weight) for s in (2, 1)]
    np.testing.assert_allclose(table.loc["nll", ["old", "new"]], expected, 1e-5)
    batches = tf.data.Dataset.from_tensor_slices((x, y, weight)).batch(70)
    pd.testing.assert_frame_equal(compare(old, new, iter(batches), resamples=20), table, atol=1e-5)
    shuffled = compare(old, new, batches.shuffle(2), resamples=2)
    np.testing.assert_allclose(shuffled["difference"], table["difference"], atol=1e-5)
    logs = compare(old.predict(x), new, x, y, sample_weight=weight, resamples=20)
    pd.testing.assert_frame_equal(logs.loc[table.index], table, atol=1e-4)


def test_what_one_version_masks_is_left_out_of_both():
    def tagger(masks):
        layers = [keras.Input((3,), dtype="int32"), keras.layers.Embedding(3, 2, mask_zero=masks)]
        network = keras.Sequential(layers)
        network.set_weights([np.array([[9.0, 0], [1, 0], [0, 2]])])
        return bl.BayesianModel(network, bl.likelihoods.Categorical(ignore_class=7))

    x, y, old, new = (
        np.array([[1, 2, 0], [2, 1, 1]]),
        np.array([[0, 0, 1], [1, 7, 0]]),
        tagger(False),
        tagger(True),
    )
    for version in old, old.predict(x):
        table = compare(version, new, x, y, resamples=5)
        assert table.loc["accuracy", ["old", "new"]].tolist() == [0.75, 0.75]
        np.testing.assert_allclose(table["difference"], 0, atol=1e-6)


def test_several_outputs(classes):
    def two_heads(scale):
        inputs = keras.Input((4,))
        heads = {"kind": inputs * scale, "size": inputs[:, :1] * scale}
        likelihoods = {"kind": "categorical", "size": bl.likelihoods.Gaussian(1.0)}
        return bl.BayesianModel(keras.Model(inputs, heads), likelihoods)

    x, old, new = classes[0][:40], two_heads(2.0), two_heads(1.0)
    y = {"kind": classes[1][:40], "size": x[:, 0]}
    for table in compare(old, new, x, y, resamples=5), compare(old.predict(x), new, x, y, resamples=5):
        assert table.loc["size_rmse", "difference"] == pytest.approx(-np.sqrt(np.mean(x[:, 0] ** 2)))
        assert table.loc["kind_nll", "new"] == pytest.approx(log_loss(y["kind"], answers(x)["mean"]), 1e-5)
    assert "crps" in compare(old, new, x, y, output="size", resamples=2).index


def test_classes_in_another_order_or_added(classes):
    x, y, names = classes[0][:100], classes[1][:100], np.array(["a", "b", "c", "d"])
    order = [2, 0, 3, 1]
    same = compare(answers(x), answers(x[:, order]), names[y], classes=(names, names[order]), resamples=5)
    np.testing.assert_allclose(same["difference"], 0, atol=1e-6)
    with pytest.warns(UserWarning, match="old version lacks the classes 'a'"):
        table = compare(answers(x[:, 1:]), answers(x), names[y], classes=(names[1:], names), resamples=50)
    padded = np.c_[np.zeros(100), answers(x[:, 1:])["mean"]]
    assert table.loc["accuracy", "old"] == pytest.approx(np.mean(padded.argmax(1) == y))
    assert table.loc["brier", "old"] == pytest.approx(np.mean((padded - np.eye(4)[y]) ** 2))
    assert table.loc["nll", "upper"] < 0
    with pytest.raises(ValueError, match="labels of both versions"):
        compare(answers(x), answers(x), names[y], classes=(names, None))


def test_one_logit_is_two_classes(linear_model, classes):
    x, y = classes[0][:50], classes[1][:50] % 2
    old, new = (
        linear_model([np.eye(4)[:, :1]], "bernoulli"),
        linear_model([np.eye(4, 2, 1) * np.eye(4)[:, :1]], "categorical"),
    )
    np.testing.assert_allclose(compare(old, new, x, y, resamples=2)["difference"], 0, atol=1e-6)


def test_repeating_rows_adds_no_certainty(classes):
    x, y = classes[0][:200], classes[1][:200]

    def width(times, **options):
        inputs = x.repeat(times, 0)
        table = compare(
            answers(2 * inputs), answers(inputs), inputs, y.repeat(times), resamples=300, **options
        )
        return table.loc["nll", "upper"] - table.loc["nll", "lower"]

    alone = width(1)
    assert width(4) == pytest.approx(alone, rel=0.2)
    assert width(4, groups=np.arange(800) // 4) == pytest.approx(alone, rel=0.2)
    assert width(4, groups=False) == pytest.approx(alone / 2, rel=0.2)
    assert width(1, groups=np.zeros(200)) == np.inf


def test_intervals_hold_the_true_difference_of_means_shares_and_calibration_errors():
    """The old version is calibrated, so chance lifts its ECE more than the new one's."""
    random = np.random.default_rng(0)

    def table(rows, resamples):
        x = 2 * random.normal(size=(rows, 3))
        y = np.argmax(x + random.gumbel(size=x.shape), -1)
        return compare(answers(x), answers(1.5 * x + [0.3, 0, 0]), y, resamples=resamples).drop("mce")

    truth = table(50_000, 2)["difference"]
    held = sum(truth.between(one["lower"], one["upper"]) for one in (table(150, 60) for _ in range(30)))
    assert held.min() >= 25, held


@pytest.mark.parametrize("format", ["keras", "tf_saved_model", "litert", "onnx"])
def test_a_file_ties_with_its_model(linear_model, classes, tmp_path, format):
    x, y, model = classes[0][:60], classes[1][:60], linear_model([np.eye(4), 2 * np.eye(4)], "categorical")
    path = tmp_path / {"keras": "model.keras", "tf_saved_model": "served/1"}.get(format, "file")
    model.save(path) if format == "keras" else model.export(path, format=format)
    table = compare(model, str(path.parent if format == "tf_saved_model" else path), x, y, resamples=5)
    assert {"nll", "accuracy", "ece"} < set(table.index)
    np.testing.assert_allclose(table["difference"], 0, atol=1e-5)
    with pytest.raises(ValueError, match="shape"):
        compare(path, path, x[:, :3], y)


def test_what_cannot_be_compared_is_refused(classes, tmp_path):
    x, y = classes[0][:20], classes[1][:20]
    for arguments, message in [
        ((answers(x), answers(x[:10]), y), "same rows"),
        ((answers(x), {"mean": x, "variance": x**2}, y), "same targets"),
        ((answers(x), answers(x), y[:10]), "each of the 20"),
        ((answers(x), answers(x)), "targets `y`"),
        ((answers(x), tmp_path, x, y), "is neither"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(*arguments)
