"""A distilled model follows its teacher, and is a model like any other."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special, stats

import bayesian_layers as bl
from bayesian_layers.data import read_frame
from bayesian_layers.inference._perturbation import perturbed
from bayesian_layers.predictive import Parameters

Dense = keras.layers.Dense
X, NEW = np.split(np.random.default_rng(0).normal(size=(700, 2)).astype("float32"), [500])
QUICK = {"epochs": 15, "perturbed_rows": 2000, "learning_rate": 0.02}


def body():
    return keras.Sequential([keras.Input((2,)), Dense(32, "relu"), Dense(32, "relu")])


def linear(units, scale):
    layer = bl.DenseReparameterization(units, posterior=bl.posteriors.Normal(initial_scale=scale))
    return keras.Sequential([keras.Input((2,)), layer])


def test_a_student_learns_the_closed_form_of_bayesian_linear_regression(assert_exports, tmp_path):
    likelihood = bl.likelihoods.Gaussian(500.0, target_mean=20_000, target_scale=1000)
    teacher = bl.BayesianModel(linear(1, 0.3), likelihood, samples=256)
    student = bl.inference.distill(teacher, body(), X, validation_data=NEW, **QUICK)
    found, taught = student.predict(NEW, verbose=0), teacher.predict(NEW, verbose=0)
    assert found.keys() == taught.keys()
    mean = 20_000 + 1000 * NEW @ teacher.network.layers[0].kernel.numpy()
    epistemic = (300**2 * NEW**2).sum(1, keepdims=True)
    assert np.sqrt(np.mean((found["mean"] - mean) ** 2)) < 50  # A tenth of the noise.
    assert np.median(abs(found["epistemic_variance"] / epistemic - 1)) < 0.15
    assert np.median(abs(found["variance"] / (epistemic + 500**2) - 1)) < 0.1
    correlation = stats.spearmanr(found["epistemic_variance"], taught["epistemic_variance"])[0]
    assert student.network.diagnostics["rank_correlation"] == pytest.approx(correlation)

    student.save(tmp_path / "student.keras")
    loaded = keras.models.load_model(tmp_path / "student.keras")
    assert loaded.network.diagnostics == student.network.diagnostics
    assert_exports(loaded, {"inputs": NEW}, ["litert"], found)


def test_each_output_is_distilled_after_its_recalibration_and_thresholds_are_left_behind():
    inputs = keras.Input((2,))
    outputs = {"kind": linear(3, 0.5)(inputs), "count": linear(1, 0.3)(inputs)}
    teacher = bl.BayesianModel(keras.Model(inputs, outputs), {"kind": "categorical", "count": "poisson"})
    teacher.attach(bl.calibration.Temperature(0.5, output="kind"))
    teacher.attach(bl.calibration.ConformalSets(0.9, 0.1, output="kind"))
    with pytest.warns(UserWarning, match=r"no \['ConformalSets'\]"):
        student = bl.inference.distill(teacher, body(), X, **QUICK)
    found, taught = student.predict(NEW, verbose=0), teacher.predict(NEW, verbose=0)
    assert taught.keys() - found.keys() == {"kind_prediction_set"}
    assert stats.entropy(taught["kind_mean"], found["kind_mean"], axis=1).mean() < 0.01
    assert np.median(abs(found["count_mean"] / taught["count_mean"] - 1)) < 0.1
    for key in "kind_mutual_information", "count_epistemic_variance":
        assert stats.spearmanr(found[key], taught[key])[0] > 0.9


def test_a_teacher_with_padding_is_distilled_at_each_position():
    def embedded(*layers):
        embedding = keras.layers.Embedding(5, 4, mask_zero=True, embeddings_initializer="glorot_normal")
        return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, *layers])

    ids = np.random.default_rng(0).integers(5, size=(40, 3)).astype("int32")
    teacher = bl.BayesianModel(embedded(bl.MCDropout(0.3), Dense(2)), "bernoulli")
    student = bl.inference.distill(teacher, embedded(), ids, **QUICK)
    found, taught = student.predictive(ids), teacher.predictive(ids)
    np.testing.assert_array_equal(found.mask, ids > 0)
    np.testing.assert_allclose(found.mean[ids > 0], taught.mean[ids > 0], atol=0.02)


def test_the_mutual_information_has_a_gradient_where_a_probability_underflows():
    logits = tf.constant([[[0.0, 1, -200], [1, 0, -200]]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        information = bl.Predictive(bl.likelihoods.Categorical(), Parameters(logits)).mutual_information
    slope = special.expit(1) * special.expit(-1) / 2  # Of half a draw's entropy, at a gap of 1.
    np.testing.assert_allclose(tape.gradient(information, logits)[0, 0], [-slope, slope, 0], atol=1e-6)


def test_perturbed_rows_keep_gaps_whole_numbers_and_categories():
    x = {
        "sizes": np.float32([[0.5, 1], [np.nan, 2], [1.5, 4]]),
        "ids": np.float32([[1], [7], [3]]),
        "towns": np.array([b"Oslo", b"Lima", b"Oslo"], object),
    }
    new = perturbed(x, 3000, 1.0, np.random.default_rng(0))
    assert np.isnan(new["sizes"]).mean(0) == pytest.approx([1 / 3, 0], abs=0.03)
    assert new["sizes"][:, 1].max() > 4 and set(new["ids"].ravel()) == set(range(1, 8))
    assert set(new["towns"]) == {b"Oslo", b"Lima"}


def test_a_network_that_cannot_be_a_student_is_refused():
    teacher = bl.BayesianModel(keras.Sequential([shared := body(), bl.MCDropout(), Dense(2)]), "categorical")
    teacher.network.build((None, 2))
    per_position = keras.Sequential([keras.Input((2,)), keras.layers.RepeatVector(3)])
    for network, rows, message in [
        (shared, X, "shares no trainable weights"),
        (linear(2, 0.1), X, "Expected a plain network"),
        (body(), X[:5], "20 rows or more"),
        (per_position, X, r"Received: \(None, 3, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            bl.inference.distill(teacher, network, rows, perturbed_rows=0)


def test_a_poisson_with_a_variance_scale_keeps_its_epistemic_share():
    teacher = bl.BayesianModel(linear(1, 0.15), bl.likelihoods.Poisson(target_scale=20))
    teacher.attach(bl.calibration.VarianceScale(4.0))
    student = bl.inference.distill(teacher, body(), X, **QUICK | {"epochs": 8})
    found, taught = student.predictive(NEW), teacher.predictive(NEW)
    shares = [np.mean(one.epistemic_variance / one.variance) for one in (found, taught)]
    assert shares[0] == pytest.approx(shares[1], abs=0.04) and shares[1] < 0.5
    assert np.median(found.variance / taught.variance) == pytest.approx(1, abs=0.1)


def test_a_student_answers_in_the_units_of_a_target_that_float32_cannot_hold():
    likelihood = bl.likelihoods.Gaussian(10.0, target_mean=1.7e9, target_scale=100.0)
    teacher = bl.BayesianModel(linear(1, 0.1), likelihood)
    student = bl.inference.distill(teacher, body(), X, **QUICK | {"epochs": 8})
    assert np.median(abs(student.predict(NEW)["mean"] - teacher.predict(NEW)["mean"])) < 3


@keras.saving.register_keras_serializable("distillation_tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = Dense(32, "relu")

    def call(self, x):
        return self.hidden(x["numbers"] if isinstance(x, dict) else x)


@pytest.mark.parametrize("network", [body, Subclassed])
def test_a_student_takes_inputs_that_float32_cannot_hold(network, tmp_path):
    keras.utils.set_random_seed(0)
    teacher = bl.BayesianModel(keras.Sequential([keras.Input((2,)), Dense(2)]), "categorical")
    teacher.compile(keras.optimizers.Adam(0.1))
    times, new = (1.7e9 + 100 * np.float64(rows) for rows in (X, NEW))
    teacher.fit(times, (X[:, 0] > 0).astype(int), verbose=0)
    bl.inference.distill(teacher, network(), times, **QUICK | {"epochs": 8}).save(tmp_path / "student.keras")
    student = keras.models.load_model(tmp_path / "student.keras")
    found = student.predict(new)["mean"]
    assert np.mean(abs(found - teacher.predict(new)["mean"])) < 0.03
    student.export(tmp_path / "1")
    serve = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    np.testing.assert_allclose(serve(tf.constant(new))["mean"], found, atol=1e-5)


def test_a_student_that_would_get_the_origins_of_another_input_is_refused():
    def of(inputs):
        return keras.Model(inputs, Dense(2)(keras.layers.Concatenate()(keras.tree.flatten(inputs))))

    keras.utils.set_random_seed(0)
    x = {"size": X[:, :1], "time": 1.7e9 + 100 * np.float64(X[:, 1:])}
    teacher = bl.BayesianModel(of({name: keras.Input((1,), name=name) for name in x}), "categorical")
    teacher.compile()
    teacher.fit(x, (X[:, 0] > 0).astype(int), verbose=0)
    with pytest.raises(ValueError, match="takes a dict"):
        bl.inference.distill(teacher, of([keras.Input((1,), name=name) for name in ("time", "size")]), x)


def on_columns(arrange=dict):
    numbers = keras.Input((2,), name="numbers")
    categories = keras.Input((1,), dtype="string", name="categories")
    is_known = keras.layers.StringLookup(vocabulary=["Oslo"], output_mode="multi_hot")(categories)
    features = Dense(2)(numbers) + keras.ops.cast(is_known, "float32")
    return keras.Model(arrange({"categories": categories, "numbers": numbers}), features)


def table_student(network):
    keras.utils.set_random_seed(0)
    frame = pd.DataFrame({"a": X[:60, 0], "b": X[:60, 1], "town": ["Oslo", "Lima"] * 30})
    teacher = bl.BayesianModel(on_columns(), "categorical")
    teacher.schema = read_frame(frame, np.arange(60) % 2, class_names=("no", "yes")).schema
    return bl.inference.distill(teacher, network, frame, epochs=1, perturbed_rows=0), frame


def test_a_tables_student_that_takes_a_list_has_no_schema():
    assert table_student(on_columns(lambda inputs: [*inputs.values()]))[0].schema is None


@pytest.mark.parametrize("network", [on_columns, Subclassed])
def test_a_tables_student_takes_its_columns_by_name(network, tmp_path):
    student, frame = table_student(network())
    student.export(tmp_path / "1")
    serve = tf.saved_model.load(str(tmp_path / "1")).signatures["columns"]
    specs = serve.structured_input_signature[1]
    served = serve(**{name: tf.constant(frame[name].tolist(), spec.dtype) for name, spec in specs.items()})
    np.testing.assert_allclose(served["mean"], student.predict(frame.iloc[:, ::-1])["mean"], atol=1e-5)
    assert set(served["prediction"].numpy()) <= {b"no", b"yes"}
