"""What the comments in the manual's examples say, by their words.

Each check gets the value of the commented expression, and the example's names as attributes.
"""

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl


def is_class_or_minus_one(value, probabilities):
    return ((value == probabilities.argmax(-1)) | (value == -1)).all()


def is_the_set_of_likeliest_classes(sets, n):
    probabilities = n.model.predict(n.x_test)["mean"]
    return sets.dtype == bool and probabilities[sets].min() > probabilities[~sets].max()


def keeps_the_decision(_, n):
    served = tf.saved_model.load("serving/triage/1").signatures["serving_default"](tf.constant(n.x_test))
    n.model.save("triage.keras")
    loaded = keras.models.load_model("triage.keras").predict(n.x_test)
    return np.array_equal(served["decision"], loaded["decision"]) and (loaded["decision"] == -1).any()


def is_the_matern_kernel(matrix, n):
    r = 3**0.5 * np.abs(n.x - n.x.T) / 0.5
    return matrix.dtype == "float64" and np.allclose(matrix, (1 + r) * np.exp(-r), atol=1e-5)


def averages_the_severities(mean, n):
    shifted = [figures for severity, figures in n.result.by_severity.items() if int(severity)]
    return len(shifted) == 5 and all(
        np.isclose(float(mean[name]), np.mean([float(figures[name]) for figures in shifted]))
        for name in ("accuracy", "nll", "ece")
    )


def is_saved_and_best(factor, n):
    n.model.save("tuned.keras")
    loaded = keras.models.load_model("tuned.keras")
    tuned = np.mean(loaded.predictive(n.x_validation).log_prob(n.y_validation))
    loaded.network.layers[-1].mean_field_factor *= 10
    return factor > 0 and tuned > np.mean(loaded.predictive(n.x_validation).log_prob(n.y_validation))


CLAIMS = {
    "whole numbers": lambda bounds, n: np.array_equal(bounds, np.abs(np.round(bounds))),
    "mean, variance, confidence, entropy...": lambda printed, n: all(
        f"'{key}'" in printed for key in ("mean", "variance", "confidence", "entropy")
    ),
    "the class, or -1 for none of them": lambda value, n: is_class_or_minus_one(
        value, n.model.predict(n.tokenize(["Who won in 1966?"]))["mean"]
    ),
    "[rows, classes], True for the classes in the set": is_the_set_of_likeliest_classes,
    "each layer changed, and each not changed with the reason": lambda printed, n: (
        "Not changed" in printed and "Dropout -> MCDropout" in printed
    ),
    'the class, or -1 for "ask a person"': lambda value, n: is_class_or_minus_one(
        value, n.model.predict(n.x_test)["mean"]
    ),
    "returns it too; `model.save` keeps the threshold": keeps_the_decision,
    "a BayesianModel, to save or export": lambda _, n: isinstance(n.ensemble.model(0), bl.BayesianModel),
    "exact, float64": is_the_matern_kernel,
    "[rows, 5] functions from the prior": lambda value, n: value.shape == (len(n.x), 5),
    "refits on up to `capacity` rows": lambda _, n: np.count_nonzero(n.model.network.layers[-1].alpha) == 40,
    "inducing points at k-means centres; without it, at N(0, I)": lambda _, n: (
        -0.01 < np.min(n.layer.inducing_points) < np.max(n.layer.inducing_points) < 1.01
    ),
    "lowest NLL; saved with the model": is_saved_and_best,
    "no training, and no old rows": lambda _, n: (
        int(n.model.optimizer.iterations) == n.model.history.params["steps"] * len(n.model.history.epoch)
    ),
    "A TFP distribution over the kernel.": lambda printed, n: (
        f"shape={tuple(n.layer.kernel.shape)}" in printed
    ),
    "no loss": lambda _, n: n.model.compiled and n.model.loss is None,
    "no loop": lambda value, n: np.allclose(value, np.mean(n.model.predictive(n.x_test).draws, 1), atol=1e-6),
    "r_hat, effective_samples, acceptance, divergences, step_size": lambda value, n: (
        set(value) == {"r_hat", "effective_samples", "acceptance", "divergences", "step_size"}
    ),
    "a constant rate": lambda _, n: np.isclose(n.model.optimizer.get_config()["learning_rate"], 0.01),
    "accuracy, nll and ece over 15 corruptions × 5 severities: cA, cNLL and cECE": averages_the_severities,  # noqa: RUF001
}
