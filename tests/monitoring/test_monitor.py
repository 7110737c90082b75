import json
import pickle
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow as tf
from sklearn.metrics import log_loss

import bayesian_layers as bl
from bayesian_layers.monitoring import Monitor
from tests.traces import traces


@pytest.fixture
def monitor(regressor, homes):
    return Monitor(regressor, *homes(1000, 1))


def linear(weights, likelihood, **options):
    weights = np.asarray(weights, np.float32)
    dense = keras.layers.Dense(weights.shape[1], use_bias=False)
    network = keras.Sequential([keras.Input(weights.shape[:1]), dense])
    dense.set_weights([weights])
    return bl.BayesianModel(network, likelihood, **options)


def two_classes(random, rows, scale=1.0):
    """The true log odds are 3 x[0]."""
    x = random.normal(size=(rows, 3)) * [scale, 1, 1]
    return x.astype(np.float32), (random.random(rows) < 1 / (1 + np.exp(-3 * x[:, 0]))).astype(int)


@pytest.fixture(scope="module")
def overconfident():
    return linear([[0, 6], [0, 0], [0, 0]], "categorical")


def test_later_dates_and_what_repeats_them_are_no_change(monitor, homes):
    x, _ = homes(4000, 2, start="2025-01-01")
    assert monitor.update(x[x["season"] == 3]).alarms == ()
    check = monitor.update(x.assign(sold=pd.Timestamp("1970-01-01")))
    assert check.columns == ["sold"]


def test_columns_are_named_and_ranked_whether_or_not_the_model_uses_them(monitor, homes):
    x, _ = homes(600, 2)
    x.loc[:150, "town"] = "Paris"
    check = monitor.update(x.assign(unused=x["unused"] * 20)[x.columns[::-1]])
    assert (check.alarms, check.columns) == (("inputs",), ["unused", "town"])
    assert (
        "Column 'town': 25% of the recent rows have a value that the model has not learned"
        in check.reasons[1]
    )
    assert "Paris" not in str(check.reasons)


def test_ignored_columns(regressor, homes):
    x, _ = homes(600, 2)
    assert not Monitor(regressor, *homes(500, 1), ignore=["area"]).update(x.assign(area=0.0)).alarms
    with pytest.raises(ValueError, match=r"`ignore` to name columns.*'are'"):
        Monitor(regressor, x, ignore="are")


def test_a_regressions_figures_are_the_estimators_own(monitor, regressor, homes):
    x, y = homes(2000, 2)
    check, (lower, upper) = monitor.update(x, y), regressor.predict_interval(x)
    mean, deviation = regressor.predict(x, return_std=True)
    assert check.alarms == ()
    assert check.measured["mae"] == pytest.approx(abs(y - mean).mean(), rel=1e-4)
    assert check.measured["nll"] == pytest.approx(
        -scipy.stats.norm.logpdf(y, mean, deviation).mean(), rel=1e-3
    )
    assert check.measured["coverage"] == pytest.approx(((lower <= y) & (y <= upper)).mean(), abs=0.001)
    assert check.intervals["mae"][0] < check.measured["mae"] < check.intervals["mae"][1]


def test_only_labels_show_that_the_answers_have_changed(monitor, homes):
    x, y = homes(300, 2)
    assert monitor.update(x).alarms == ()
    assert monitor.update(x, y + 30).alarms == ("errors",)
    assert monitor.update(homes(300, 3)[0]).alarms == ("errors",)
    assert monitor.update(*homes(2000, 4)).alarms == ()
    assert monitor.history["errors"].tolist() == [False, True, True, False]
    assert len(monitor.plot().axes) == 3


def test_rows_whose_labels_come_later_do_not_count_twice(overconfident):
    random = np.random.default_rng(0)
    once, twice = (Monitor(overconfident, *two_classes(np.random.default_rng(1), 1000)) for _ in range(2))
    found = []
    for _ in range(30):
        x, y = two_classes(random, 10)
        x[:, 1] += 1
        found.append((once.update(x).alarms, twice.update(x).alarms, twice.update(x, y).alarms))
    assert all(a == b == c for a, b, c in found)
    assert found[0][0] == () and found[-1][0] == ("inputs",)


def test_the_estimate_follows_harder_rows_though_the_model_is_overconfident(overconfident):
    random = np.random.default_rng(0)
    monitor = Monitor(overconfident, *two_classes(random, 4000))
    for scale in 0.3, 1.0, 3.0:
        x, y = two_classes(random, 5000, scale)
        check, probabilities = monitor.update(x, y), overconfident.predict(x, verbose=0)["mean"]
        accuracy = (probabilities.argmax(1) == y).mean()
        assert check.measured["accuracy"] == pytest.approx(accuracy)
        assert check.measured["nll"] == pytest.approx(log_loss(y, probabilities), rel=1e-3)
        assert check.intervals["accuracy"][0] < accuracy < check.intervals["accuracy"][1]
        assert abs(check.estimated["accuracy"] - accuracy) < 0.02 < probabilities.max(1).mean() - accuracy


def test_a_batch_is_the_same_in_any_order_or_form_and_may_lack_some_labels(overconfident):
    random = np.random.default_rng(0)
    monitor, (x, y) = Monitor(overconfident, *two_classes(random, 500)), two_classes(random, 40_000)
    whole, order = monitor.update(x, y), np.argsort(x[:, 0])
    for batch in (x[order], y[order]), (tf.data.Dataset.from_tensor_slices((x, y)).batch(9000),):
        check = monitor.update(*batch)
        assert check.alarms == ()
        assert check.estimated | check.measured == pytest.approx(whole.estimated | whole.measured)
    some = monitor.update(x[:300], [*y[:100], *[None] * 200])
    assert (some.rows, some.measured) == (300, pytest.approx(monitor.update(x[:100], y[:100]).measured))
    assert monitor.update(x[:1], [np.nan]).measured == {}


def test_the_coverage_is_that_of_the_served_bounds():
    random, model = np.random.default_rng(0), linear([[1.0]], "poisson")
    x = random.normal(size=(1500, 1)).astype(np.float32)
    y = random.poisson(np.asarray(model.predictive(x).mean))
    lower, upper = map(np.asarray, model.predictive(x).interval(0.9))
    earlier = Monitor(model, x, y)
    assert earlier.reference["coverage"] == pytest.approx(((lower <= y) & (y <= upper)).mean())
    bl.calibration.fit_conformal(model, x, y, level=0.5)
    served = model.predict(x, verbose=0)
    covered = ((served["lower"] <= y) & (y <= served["upper"])).mean()
    assert Monitor(model, x, y).reference["coverage"] == pytest.approx(covered)
    with pytest.raises(ValueError, match="differs in its guarantee"):
        earlier.update(x)


def test_it_resumes_exactly_and_does_not_grow(monitor, regressor, homes, tmp_path):
    path, batches = tmp_path / "monitor.npz", [homes(40, seed) for seed in range(2, 14)]
    batches = [(x.assign(area=x["area"] + 25), y if n % 2 else None) for n, (x, y) in enumerate(batches)]
    for batch in batches[:2]:
        monitor.update(*batch)
    monitor.save(path)
    resumed = Monitor.load(path, pickle.loads(pickle.dumps(regressor)))
    for batch in batches[2:]:
        assert (check := resumed.update(*batch)) == monitor.update(*batch)
    assert check.columns == ["area"]
    pd.testing.assert_frame_equal(resumed.history, monitor.history)

    def arrays():
        with zipfile.ZipFile(path) as archive:
            return [entry.file_size for entry in archive.infolist() if entry.filename != "monitor.npy"]

    before = arrays()
    monitor.update(*homes(40_000, 20))
    monitor.save(path)
    assert arrays() == before


def test_the_history_is_bounded():
    answers = {"mean": np.linspace(2, 3, 50), "variance": np.ones(50)}
    monitor = Monitor(None, answers)
    for _ in range(1010):
        monitor.update(answers)
    assert monitor.history.index.tolist() == list(range(11, 1011))


@pytest.mark.parametrize("rows", [30, 1000])
def test_the_file_holds_no_row(regressor, homes, rows, tmp_path):
    (x, y), (new, _) = homes(rows, 1), homes(1, 2)
    x.loc[0, ["area", "floors", "town"]] = 98765.4321, 1234.5678, "Secretville"
    monitor = Monitor(regressor, x, y)
    monitor.update(new.assign(town="Hiddenham"), [4321.9876])
    monitor.save(tmp_path / "monitor.npz")
    numbers = [*x["area"][:200], *x["unused"][:200], *y[:200], 1234.5678, 4321.9876, new["area"][0]]
    marks = {str(mark): mark for mark in ("Secretville", "Hiddenham", tmp_path, *numbers)}
    assert traces(tmp_path, marks) == {}


def test_a_changed_model_is_refused(tmp_path):
    model, (x, y) = (
        linear([[0, 6], [0, 0], [0, 0]], "categorical"),
        two_classes(np.random.default_rng(0), 200),
    )
    monitor, weights = Monitor(model, x, y), model.get_weights()
    monitor.save(path := tmp_path / "monitor.npz")
    model.set_weights([weights[0] * 2, *weights[1:]])
    for call in lambda: monitor.update(x), lambda: Monitor.load(path, model):
        with pytest.raises(
            ValueError, match=r"differs in its weights\. Each version needs a monitor of its own"
        ):
            call()
    model.set_weights(weights)
    assert monitor.update(x).rows == 200
    bl.calibration.fit_temperature(model, x, y)
    with pytest.raises(ValueError, match="differs in its recalibration"):
        monitor.update(x)


def test_what_is_refused_leaves_no_trace(monitor, regressor, homes, tmp_path):
    x, y = homes(100, 2)
    for message, call in {
        "a label for each of 100 rows": lambda: monitor.update(x, y[:-1]),
        "no column 'area'": lambda: monitor.update(x.drop(columns="area")),
        "no rows|0 sample": lambda: monitor.update(x[:0]),
        "Call `update` first": monitor.plot,
        "at least 30 rows": lambda: Monitor(regressor, x[:29], y[:29]),
        "reference had none": lambda: Monitor(regressor, x).update(x, y),
        "`false_alarm_rate` between 0 and 1": lambda: Monitor(regressor, x, y, false_alarm_rate=5),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert monitor.history.empty

    (path := tmp_path / "other").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        monitor.save(path)
    with pytest.raises(ValueError, match="is another, or is damaged"):
        Monitor.load(path, regressor)
    monitor.save(path, overwrite=True)
    with pytest.raises(FileExistsError):
        Monitor(regressor, x, y).save(path)
    with pytest.raises(ValueError, match=r"Monitor.load\(path, model\)"):
        Monitor.load(path)


def test_logged_responses_give_the_models_figures(overconfident, tmp_path):
    def reply(x):
        answers = overconfident.predict(x, verbose=0)
        return json.dumps(
            {"predictions": [{k: v[n].tolist() for k, v in answers.items()} for n in range(len(x))]}
        )

    random, names = np.random.default_rng(0), np.array(["no", "yes"])
    (x, y), (new, labels) = two_classes(random, 1000), two_classes(random, 600, 0.2)
    Monitor(None, overconfident.predict(x, verbose=0), names[y], classes=names).save(tmp_path / "monitor.npz")
    logged = Monitor.load(tmp_path / "monitor.npz")
    check, direct = logged.update(reply(new), names[labels]), Monitor(overconfident, x, y).update(new, labels)
    assert (check.alarms, check.columns, direct.columns) == (("inputs", "errors"), [], [0])
    assert check.estimated | check.measured == pytest.approx(direct.estimated | direct.measured, rel=1e-4)
    assert Monitor(reply(x), y).reference == pytest.approx(logged.reference)


def test_a_fall_in_amounts_with_zeros_is_an_error_though_the_intervals_hold_them():
    random = np.random.default_rng(0)

    def log(factor):
        mean = random.uniform(50, 150, 1000)
        y = (random.random(1000) < 0.4) * random.gamma(4, factor * mean / 1.6)
        return {"mean": mean, "variance": 2 * mean**2, "lower": 0 * mean, "upper": 4 * mean}, y

    monitor = Monitor(None, *log(1))
    assert not any(monitor.update(*log(1)).alarms for _ in range(5))
    check = monitor.update(*log(0.2))
    assert check.alarms == ("errors",) and check.measured["coverage"] > 0.99
    assert "below half of their prediction" in check.reasons[0]


def test_logged_rows_that_the_export_refused_are_a_change():
    random = np.random.default_rng(0)

    def log(refused):
        mean = np.where(random.random(1000) < refused, np.nan, random.normal(size=1000))
        y = np.nan_to_num(mean) + random.normal(size=1000)
        return {"mean": mean, "variance": 0 * mean + 1, "lower": mean - 1, "upper": mean + 1}, y

    monitor = Monitor(None, *log(0.01))
    check = monitor.update(*log(0.3))
    assert check.alarms == ("inputs",) and "are blank" in check.reasons[0]
    assert check.measured == pytest.approx({"mae": 0.8, "coverage": 0.68}, abs=0.05)
    assert check.estimated["mae"] == pytest.approx(0.8, abs=0.05)
    with pytest.raises(ValueError, match=r"like the reference's.*'lower'"):
        monitor.update({"mean": np.arange(5.0), "variance": np.ones(5)})


def test_images_are_watched_by_their_features(digits, tmp_path):
    x_train, x_test, y_train, y_test = digits
    x, y = np.concatenate([x_train, x_test]).reshape(-1, 8, 8, 1), np.append(y_train, y_test)
    layers = [keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(10)]
    model = bl.BayesianModel(keras.Sequential([keras.Input((8, 8, 1)), *layers]), "categorical")
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(x[:600], y[:600], epochs=8, verbose=0)
    Monitor(model, x[600:1400], y[600:1400]).save(tmp_path / "monitor.npz")
    assert traces(tmp_path, {str(n): x[n].ravel()[16:48] for n in range(600, 700)}) == {}
    monitor, x, y = Monitor.load(tmp_path / "monitor.npz", model), x[1400:], y[1400:]

    check = monitor.update(x, y)
    assert check.alarms == ()
    assert check.intervals["accuracy"][0] < check.measured["accuracy"] < check.intervals["accuracy"][1]
    speckled = np.where(np.random.default_rng(0).random(x[:200].shape) < 0.3, 1 - x[:200], x[:200])
    check, confidence = (
        monitor.update(speckled, y[:200]),
        model.predict(speckled, verbose=0)["confidence"].mean(),
    )
    assert (check.alarms, check.columns) == (("inputs", "errors"), [])
    assert any("distance from the reference" in reason for reason in check.reasons)
    accuracy = check.measured["accuracy"]
    assert abs(check.estimated["accuracy"] - accuracy) < (confidence - accuracy) / 2


def test_padded_tokens_with_a_label_each_and_several_outputs():
    random, tokens = np.random.default_rng(0), keras.Input((None,), dtype="int32")
    hidden = keras.layers.Embedding(40, 6, mask_zero=True)(tokens)
    pooled = keras.layers.GlobalAveragePooling1D()(hidden)
    network = keras.Model(
        tokens, {"tags": keras.layers.Dense(3)(hidden), "on": keras.layers.Dense(2)(pooled)}
    )
    model = bl.BayesianModel(network, {"tags": "categorical", "on": "bernoulli"})

    def rows(count, first=1, padding=0):
        x = np.pad(random.integers(first, first + 20, (count, 5)), [(0, 0), (0, padding)]).astype(np.int32)
        return x, {"tags": x % 3, "on": x[:, :2] % 2}

    with pytest.raises(ValueError, match="`output` to be one of"):
        Monitor(model, *rows(50))
    for output in "tags", "on":
        monitor = Monitor(model, *rows(600), output=output)
        check = monitor.update(*rows(2000, padding=6))
        assert check.alarms == ()
        assert check.measured["accuracy"] == pytest.approx(monitor.reference["accuracy"], abs=0.05)
        assert monitor.update(rows(300, first=20)[0]).alarms == ("inputs",)
