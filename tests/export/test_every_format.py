"""Every likelihood, stage and encoder goes through every format, at realistic scales.

The likelihoods come from their registry. A new stage or encoder fails a test here until a model has it.
"""

import keras
import numpy as np
import pandas as pd
import pytest

import bayesian_layers as bl
from bayesian_layers._compat.private import layers_of
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.evaluation.ood_stage import UncertaintyFlag
from bayesian_layers.predictive import Stage
from bayesian_layers.tabular.encoder import TableEncoder, table_inputs
from tests.machines.tf_serving import serve

ROWS, CLASSES = 120, 3
_RANDOM = np.random.default_rng(0)
SIZES = _RANDOM.normal([90_000, 1990, 0.002], [30_000, 20, 0.001], (ROWS, 3)).astype("float32")
REGIONS = np.arange(ROWS, dtype="float32")[:, None] % 2
X = {"floor area": SIZES, "région": REGIONS}
NEW = {"floor area": SIZES[:12] * np.float32(1.001), "région": np.float32([[0], [1], [7]] * 4)}
PRICES, LABELS = np.round(_RANDOM.gamma(9, 35_000, (ROWS, 1))), np.arange(ROWS) % CLASSES


def of_outputs(likelihoods):
    """An untrained model with raw inputs and an output for each likelihood, and its targets."""
    sizes, region = keras.Input((3,), name="floor area"), keras.Input((1,), name="région")
    scaled = keras.layers.Normalization(mean=SIZES.mean(0), variance=SIZES.var(0))(sizes)
    hidden = keras.layers.Dense(32, "gelu")(keras.layers.Concatenate()([scaled, region]))
    hidden = bl.MCDropout(0.1)(keras.layers.Dense(32, "tanh")(hidden))
    outputs, y = {}, {}
    for key, name in likelihoods.items():
        one = likelihoods[key] = (
            bl.likelihoods.Gaussian(50_000) if name == "gaussian" else bl.likelihoods.get(name)
        )
        if one.is_classification:
            y[key] = np.eye(CLASSES)[LABELS] if name == "bernoulli" else LABELS
        else:
            y[key] = np.round(PRICES / 20_000) if one.support.discrete else PRICES
            likelihoods[key] = one.scaled_to(y[key])
        outputs[key] = keras.layers.Dense(one.units(CLASSES if one.is_classification else 1))(hidden)
    return bl.BayesianModel(keras.Model([sizes, region], outputs), likelihoods, samples=4), y


def likelihoods():
    return of_outputs({name: name for name in LIKELIHOODS.names()})[0], NEW


def quantile_scores():
    """This likelihood's CDF needs every special function."""
    model, y = of_outputs({"visits": "negative-binomial"})
    bl.calibration.fit_conformal(model, X, y, level=0.8, score="quantile", output="visits")
    return model, NEW


def stages():
    kinds = dict.fromkeys(["sets", "aps", "raps"], "categorical") | {"labels": "bernoulli"}
    model, y = of_outputs(kinds | dict.fromkeys(["price", "drifting", "regional"], "heteroscedastic"))
    calibration, decisions = bl.calibration, bl.decisions
    calibration.fit_temperature(model, X, y, output="sets")
    calibration.fit_label_shift(model, X, reference=(X, y), output="aps")
    calibration.fit_variance_scale(model, X, y, output="price")
    for output in "sets", "price":
        calibration.fit_distance_scaling(model, X, y, training_data=(X, y), output=output)
    for output, options in {
        "sets": {},
        "aps": {"score": "aps", "by": "class"},
        "raps": {"score": "raps", "by": "région"},
        "price": {},
        "drifting": {"adapt": 0.01},
        "regional": {"by": "région"},
    }.items():
        calibration.fit_conformal(model, X, y, level=0.6, output=output, **options)
    calibration.fit_miss_rate(model, X, y, rate=0.3, output="labels")
    predictive = model.predictive(X)["sets"]
    costs = decisions.LeastCost(250_000 * (1 - np.eye(CLASSES)))
    flag = UncertaintyFlag(score="dempster_shafer", threshold=0.4)
    for rule in (
        costs,
        flag,
        decisions.Deferral.fit(predictive, budget=0.3),
        decisions.OpenSet.fit(predictive),
    ):
        rule.output = "sets"
        model.attach(rule)
    return model, NEW


def stages_on_features():
    scaling = keras.layers.Normalization(mean=SIZES.mean(0), variance=SIZES.var(0))
    layers = [
        keras.Input((3,), name="inputs"),
        scaling,
        keras.layers.Dense(96, "tanh"),
        bl.DenseFlipout(CLASSES),
    ]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical", samples=4)
    bl.evaluation.NearestNeighbors(model, SIZES[:60]).attach(SIZES[60:])
    return model, {"inputs": NEW["floor area"]}


def plain_table():
    inputs, towns = table_inputs(2, 2), [["female", "male"], ["Oslo", "Tromsø", "Lima"]]
    encoder = TableEncoder(
        mean=[3e5, 2e4], scale=[9e4, 300], flagged=[0], cycles=[[1, 7]], vocabularies=towns
    )
    model = bl.BayesianModel(keras.Model(inputs, bl.DenseRank1(2)(encoder(inputs))), "categorical", samples=4)
    return model, {
        "numbers": np.float32([[np.nan, 20_527], [250_000, 19_800], [410_000, np.nan]]),
        "categories": np.array([["female", "Tromsø"], ["Female", "Oslo"], ["male", "Rome"]], object),
    }


def default_estimator():
    """Costs with many zeros, by patient, with an exposure and a weekly pattern."""
    random, rows = np.random.default_rng(0), np.arange(300)
    days, years = random.integers(0, 200, 300), random.uniform(0.2, 2, 300)
    frame = pd.DataFrame(
        {
            "patient": [f"patient {number}" for number in rows // 6],
            "street": pd.Categorical([f"street {number}" for number in rows % 50]),
            "income": random.normal(300_000, 60_000, 300),
            "visit": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "years": years,
        }
    )
    costs = (random.random(300) < 0.7) * random.gamma(4, 5000 * years * (1 + (days % 7 == 2)))
    options = {"groups": "patient", "time": False, "exposure": "years", "random_state": 0, "verbose": False}
    regressor = bl.estimators.BayesianRegressor(**options).fit(frame, costs)
    new = frame[:14].assign(visit=pd.date_range("2024-03-01", periods=14))  # Each weekday twice.
    new.loc[0, "patient"], new.loc[1, "income"], new.loc[2, "years"] = "a new one", np.nan, 0.0
    return regressor.model_, regressor.model_inputs(new)


# A SavedModel is the model's own graph, so the ones that other tests serve are not repeated here.
FORMATS = {
    likelihoods: ("tf_saved_model", "onnx", "litert", "litert float16"),
    quantile_scores: ("litert",),
    stages: ("tf_saved_model", "onnx", "litert"),
    stages_on_features: ("onnx", "litert"),
    plain_table: ("onnx", "litert"),
    default_estimator: ("onnx", "litert", "litert int8"),
}
CASES = {f"{make.__name__}: {format}": (make, format) for make in FORMATS for format in FORMATS[make]}


@pytest.fixture(scope="module")
def made():
    """Each model with its inputs and its answers, made when first asked for."""
    found = {}

    def get(make):
        if make not in found:
            keras.utils.set_random_seed(0)
            model, x = make()
            found[make] = model, x, model.predict(x, verbose=0)
        return found[make]

    return get


@pytest.mark.filterwarnings("ignore:No calibration row was in the groups")
@pytest.mark.parametrize("case", CASES)
def test_the_file_answers_as_predict(case, made, runtimes, tmp_path):
    make, (format, _, quantize) = CASES[case][0], CASES[case][1].partition(" ")
    (model, x, expected), path = made(make), tmp_path / "1"
    model.export(path, format, quantize=quantize or None)
    found = serve(path, x)[0] if format == "tf_saved_model" else runtimes[format](path)(x)
    assert found.keys() - {"prediction"} == expected.keys()
    tolerance = {"": 2e-4, "float16": 5e-3, "int8": 5e-2}[quantize]
    for key, values in expected.items():
        assert (found[key].dtype, found[key].shape) == (values.dtype, values.shape), key
        is_whole = values.dtype.kind != "f" or ((np.abs(values) < 1000).all() and (values % 1 == 0).all())
        if quantize and is_whole:
            assert np.mean(found[key] != values) < 0.2, key
        else:
            size = np.abs(values[np.isfinite(values)]).max(initial=1) if values.dtype.kind == "f" else 0
            np.testing.assert_allclose(found[key], values, 0, tolerance * size, err_msg=key)
    if make is stages:  # No calibration row was in the region 7.
        assert (found["regional_upper"][2::3] == np.inf).all() and (
            found["regional_lower"][2::3] == -np.inf
        ).all()


def registered(base, package):
    bl.estimators.BayesianRegressor, bl.evaluation.NearestNeighbors  # noqa: B018  (Imports their classes.)
    kinds = (kind for kind in keras.saving.get_custom_objects().values() if isinstance(kind, type))
    return {kind for kind in kinds if issubclass(kind, base) and kind.__module__.startswith(package)}


@pytest.mark.filterwarnings("ignore:No calibration row was in the groups")
def test_every_stage_and_encoder_is_in_one_of_the_models(made):
    attached = {type(stage) for make in (stages, stages_on_features) for stage in made(make)[0].stages}
    assert not registered(Stage, "bayesian_layers") - attached
    networks = [made(make)[0].network for make in (plain_table, default_estimator)]
    used = {type(layer) for network in networks for layer in layers_of(network, keras.Layer)}
    assert not registered(keras.Layer, "bayesian_layers.tabular") - used
