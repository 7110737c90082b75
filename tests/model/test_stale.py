"""What was fitted belongs to what it was fitted on: every stage, against every way of changing a model."""

import dataclasses
import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.evaluation.ood_stage import UncertaintyFlag
from bayesian_layers.predictive import Stage

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)).astype("float32")
TARGETS = {"categorical": (X[:, 0] + X[:, 1] > RANDOM.normal(size=60)).astype(int), "gaussian": X[:, 0]}
calibration, decisions = bl.calibration, bl.decisions


def attaching(make):
    return lambda model, y: model.attach(make(model.predictive(X), y))


def conformal(**options):
    return lambda model, y: calibration.fit_conformal(model, X, y, **options)


# Each stage: its likelihood, how it is fitted, and what it depends on.
WEIGHTS, ALL = {"weights"}, {"weights", "noise", "recalibration", "draws"}
STAGES = {
    "Temperature": ("categorical", lambda model, y: calibration.fit_temperature(model, X, y), WEIGHTS),
    "VarianceScale": ("gaussian", lambda model, y: calibration.fit_variance_scale(model, X, y), WEIGHTS),
    "DistanceScaling": (
        "categorical",
        lambda model, y: calibration.fit_distance_scaling(model, X, y, training_data=X),
        ALL - {"recalibration"},
    ),
    "LabelShift": (
        "categorical",
        lambda model, y: calibration.fit_label_shift(model, X, reference=(X, y)),
        WEIGHTS,
    ),
    "ConformalSets": ("categorical", conformal(), ALL),
    "ConformalIntervals": ("gaussian", conformal(), ALL),
    "ConformalRegions": ("categorical", conformal(score="aps"), ALL),
    "AdaptiveConformal": ("gaussian", conformal(adapt=0.01), ALL),
    "MissRate": ("categorical", lambda model, y: calibration.fit_miss_rate(model, X, y, rate=0.2), ALL),
    "Deferral": ("gaussian", attaching(lambda p, y: decisions.Deferral.fit(p, budget=0.2)), ALL),
    "OpenSet": ("categorical", attaching(lambda p, y: decisions.OpenSet.fit(p)), ALL),
    "OutOfDistribution": (
        "categorical",
        lambda model, y: bl.evaluation.NearestNeighbors(model, X).attach(X),
        ALL - {"recalibration"},
    ),
    "UncertaintyFlag": (
        "categorical",
        attaching(lambda p, y: UncertaintyFlag(score="entropy", threshold=0.5)),
        ALL,
    ),
    "LeastCost": ("categorical", lambda model, y: model.attach(decisions.LeastCost(1 - np.eye(2))), set()),
}


def nudged(model):
    """One entry of one kernel."""
    weights = model.get_weights()
    next(w for w in weights if w.shape == (3, 700))[0, 1] += 0.5
    model.set_weights(weights)


def trained_by_hand(model):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model.network(X) ** 2)
    keras.optimizers.SGD(0.01).apply(
        [tape.gradient(loss, model.network.layers[0].kernel)], [model.network.layers[0].kernel]
    )


def recalibrated(model):
    is_classes = model.likelihood.is_classification
    model.attach((calibration.Temperature if is_classes else calibration.VarianceScale)(3.0))


def with_posterior(change):
    """The GP head's own refusal must not be what hides a stale stage."""
    return lambda model: (change(model), model.fit_posterior(X))


CHANGES = {
    "set_weights": ("weights", with_posterior(nudged)),
    "a loop": ("weights", with_posterior(trained_by_hand)),
    "prune": ("weights", with_posterior(lambda model: bl.variational.prune(model, 0.5))),
    "fit_posterior": ("weights", lambda model: model.fit_posterior(np.concatenate([X, X + 1]))),
    "update_posterior": ("weights", lambda model: bl.gp.update_posterior(model, X + 1)),
    "load_weights": ("weights", lambda model: model.load_weights(model.other_weights)),
    "set_stochastic": ("noise", lambda model: bl.set_stochastic(model, False)),
    "a recalibration": ("recalibration", recalibrated),
    "seed": ("draws", lambda model: setattr(model, "seed", 5)),
    "no seed": ("draws", lambda model: setattr(model, "seed", None)),
    "samples": ("draws", lambda model: setattr(model, "samples", 2)),
    "the same weights": (None, lambda model: model.set_weights(model.get_weights())),
    "set_num_examples": (None, lambda model: bl.set_num_examples(model, 1000)),
}


def new_model(likelihood):
    head = bl.RandomFeatureGaussianProcess(2 if likelihood == "categorical" else 1, num_features=8)
    network = keras.Sequential([keras.Input((3,)), bl.DenseFlipout(700), head])
    model = bl.BayesianModel(
        network, bl.likelihoods.Gaussian(1.0) if likelihood == "gaussian" else likelihood, samples=4
    )
    model.fit_posterior(X, TARGETS[likelihood])
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for likelihood in TARGETS:
        model = found[likelihood] = new_model(likelihood)
        path, start = tmp_path_factory.mktemp("weights") / "other.weights.h5", model.get_weights()
        with_posterior(nudged)(model)
        model.save_weights(path)
        model.set_weights(start)
        model.other_weights = str(path)
    return found


def test_every_stage_is_listed():
    registered = keras.saving.get_custom_objects().items()
    stages = [
        kind
        for name, kind in registered
        if name.startswith("bayesian_layers") and isinstance(kind, type) and issubclass(kind, Stage)
    ]
    assert {kind.__name__ for kind in stages} == set(STAGES)


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_is_refused_after_just_those_changes_that_bear_on_it(name, models, tmp_path):
    likelihood, fit, depends_on = STAGES[name]
    model = models[likelihood]
    model.detach()
    fit(model, TARGETS[likelihood])
    (stage,), start, before = model.stages, model.get_weights(), model.predict(X)
    assert type(stage).__name__ == name
    for label, (kind, change) in CHANGES.items():
        change(model)
        if kind in depends_on:
            for use in model.predict, model, lambda _: model.export(tmp_path / "1"):
                if label == "no seed" and use not in (model.predict, model):
                    continue  # An export's seed is then 0.
                with pytest.raises(
                    ValueError, match=f"The stage {name} .* fit it again|The stage {name} .* Fit it"
                ):
                    use(X)
        else:
            model._require_fitted(model.stages)  # Predicting would only add a trace for each change.
        model.seed, model.samples = 0, 4
        if label == "set_stochastic":
            bl.set_stochastic(model, True)
        model.detach()
        model.set_weights(start)
        model.attach(stage)
    for key, values in model.predict(X).items():
        np.testing.assert_array_equal(values, before[key])


@pytest.fixture
def guaranteed(models):
    model = models["categorical"]
    model.detach()
    calibration.fit_temperature(model, X, TARGETS["categorical"])
    calibration.fit_conformal(model, X, TARGETS["categorical"])
    start = model.get_weights()
    yield model
    model.seed = 0
    model.set_weights(start)


def test_a_guarantee_holds_for_its_own_draws_and_recalibration(guaranteed):
    for options in {"seed": 5}, {"seed": None}, {"samples": 2}:
        with pytest.raises(ValueError, match="seed=0 and samples=4"):
            guaranteed.predict(X, **options)
    assert guaranteed.predictive(X, seed=5).mean.shape == (60, 2)  # It serves no set.
    guaranteed.detach(calibration.Temperature)
    with pytest.raises(ValueError, match="fit_conformal"):
        bl.evaluation.evaluate(guaranteed, X, TARGETS["categorical"])


def test_a_network_without_noise_has_the_same_draws_for_any_seed():
    model = bl.BayesianModel(keras.Sequential([keras.Input((3,)), bl.DenseBatchEnsemble(2)]), "categorical")
    calibration.fit_conformal(model, X, TARGETS["categorical"])
    np.testing.assert_array_equal(
        model.predict(X, seed=5, samples=2)["prediction_set"], model.predict(X)["prediction_set"]
    )


@pytest.mark.parametrize("name", ["ConformalSets", "OpenSet", "OutOfDistribution"])
def test_fitting_a_threshold_fixes_the_seed(name, guaranteed):
    guaranteed.detach()
    guaranteed.seed = None
    STAGES[name][1](guaranteed, TARGETS["categorical"])
    np.testing.assert_array_equal(guaranteed.predict(X)["mean"], guaranteed.predict(X)["mean"])


def test_what_was_fitted_before_a_change_cannot_be_attached_after_it(guaranteed):
    guaranteed.detach()
    score, predictive = bl.evaluation.NearestNeighbors(guaranteed, X), guaranteed.predictive(X)
    with_posterior(nudged)(guaranteed)
    with pytest.raises(ValueError, match="stale"):
        score.attach(X)
    guaranteed.attach(decisions.OpenSet.fit(predictive[:40]))
    with pytest.raises(ValueError, match="OpenSet is stale"):
        guaranteed.predict(X)


def test_a_stage_made_by_hand_serves_several_models(models):
    @dataclasses.dataclass
    class Own(Stage):
        pass

    stage = Own()
    for model in models.values():
        model.detach()
        model.attach(stage)
    assert all(model.predict(X)["mean"].shape[0] == 60 for model in models.values())


def test_a_file_keeps_its_stamps_and_one_without_takes_those_of_its_weights(guaranteed, tmp_path):
    start = guaranteed.get_weights()
    with_posterior(nudged)(guaranteed)
    guaranteed.save(tmp_path / "new.keras")
    loaded = keras.models.load_model(tmp_path / "new.keras")
    with pytest.raises(ValueError, match="stale"):
        loaded.predict(X)
    loaded.set_weights(start)
    assert "prediction_set" in loaded.predict(X)

    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        config = json.loads(new.read("config.json"))
        del config["config"]["stamps"]
        for member in new.namelist():
            old.writestr(member, json.dumps(config) if member == "config.json" else new.read(member))
    loaded = keras.models.load_model(tmp_path / "old.keras")
    saved = loaded.get_weights()
    loaded.set_weights(start)  # Before any prediction.
    with pytest.raises(ValueError, match="stale"):
        loaded.predict(X)
    loaded.set_weights(saved)
    assert "prediction_set" in loaded.predict(X)


def test_a_noise_that_was_set_from_errors_goes_stale_with_the_network():
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    network.compile(keras.optimizers.SGD(0.2), "mse")
    model = bl.BayesianModel(network)
    model.fit_posterior(X, X[:, 0])
    network.fit(X, X[:, 0], verbose=0)
    with pytest.raises(ValueError, match="noise is stale"):
        model.predict(X)
    model.fit_posterior(X, X[:, 0])
    assert model.predict(X)["variance"] == pytest.approx(np.mean((network(X) - X[:, :1]) ** 2), rel=1e-4)


@pytest.mark.parametrize("likelihood", TARGETS)
def test_evaluate_scores_the_bounds_that_are_served(likelihood, models):
    model, y = models[likelihood], TARGETS[likelihood]
    model.detach()
    calibration.fit_conformal(model, X[:30], y[:30], level=0.7)
    answer, figures = model.predict(X), bl.evaluation.evaluate(model, X, y, resamples=2).test
    if likelihood == "gaussian":
        lower, upper = answer["lower"][:, 0], answer["upper"][:, 0]
        covered, size = (lower <= y) & (y <= upper), upper - lower
    else:
        covered, size = answer["prediction_set"][np.arange(60), y], answer["prediction_set"].sum(1)
    assert figures["conformal_coverage"].value == pytest.approx(covered.mean())
    assert figures["conformal_size"].value == pytest.approx(size.mean(), rel=1e-5)
