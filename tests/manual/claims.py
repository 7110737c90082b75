"""What the comments in the manual's examples say, by their words.

Each check gets the value of the commented expression, and the example's names as attributes.
"""

import numpy as np


def is_class_or_minus_one(value, probabilities):
    return ((value == probabilities.argmax(-1)) | (value == -1)).all()


def is_the_set_of_likeliest_classes(_, n):
    probabilities = n.model.predict(n.x_test)["mean"]
    return n.sets.dtype == bool and probabilities[n.sets].min() > probabilities[~n.sets].max()


def serves(answer, expected):
    """Whether an export's answer holds these outputs."""
    return all(np.allclose(answer[key], values, rtol=1e-4, atol=1e-5) for key, values in expected.items())


def is_a_band_of_hours(_, n):
    expected = n.model.predict(n.orders[None, -48:])
    return serves(n.answer, expected) and all(expected[key].shape == (1, 24) for key in ("lower", "upper"))


def averages_the_samples(_, n):
    draws = n.model.predictive(n.x_test).draws.numpy()
    expected = {"mean": draws.mean(1), "epistemic_variance": draws.var(1)}
    return draws.shape[1] == 32 and serves(n.answer, expected)


def averages_the_severities(mean, n):
    shifted = [figures for severity, figures in n.shifted.by_severity.items() if int(severity)]
    return len(shifted) == 5 and all(
        np.isclose(float(mean[name]), np.mean([float(figures[name]) for figures in shifted]))
        for name in ("accuracy", "nll", "ece")
    )


CLAIMS = {
    "`inputs`, because of `area`": lambda _, n: (n.check.alarms, n.check.columns) == (("inputs",), ["area"]),
    "`errors` alone": lambda _, n: n.check.alarms == ("errors",),
    "the whole interval is below zero": lambda _, n: n.table.loc["nll", "upper"] < 0,
    "one value for each of the next 24 hours": is_a_band_of_hours,
    "what it chose and why": lambda printed, n: "chose an ensemble" in printed,
    "one class and one uncertainty for each pixel": lambda _, n: (
        n.classes.shape == n.entropy.shape == n.new.shape[:3] and serves(n.answer, n.model.predict(n.new))
    ),
    "each row's class, and its probability": lambda _, n: serves(n.answer, n.model.predict(n.x[-3:])),
    "Laplace's answers": lambda _, n: serves(n.answer, n.laplace.predict(n.x_test[:3])),
    "in `predict`, this is size_variance": lambda value, n: np.allclose(
        value, n.model.predict(n.x_test)["size_variance"], rtol=1e-4
    ),
    "-log p(x) for each row": lambda value, n: value.shape == (5,) and (value > 0).all(),
    "mean, variance, confidence, entropy...": lambda printed, n: all(
        f"'{key}'" in printed for key in ("mean", "variance", "confidence", "entropy")
    ),
    "the class, or -1 for none of them": lambda _, n: is_class_or_minus_one(
        n.answer["label"].numpy(), n.model.predict(n.queries)["mean"]
    ),
    "[rows, classes], True for the classes in the set": is_the_set_of_likeliest_classes,
    "each layer that was changed, and how": lambda printed, n: printed.count("-> DenseLoRAEnsemble") == 2,
    'the class, or -1 for "ask a person"': lambda value, n: is_class_or_minus_one(
        value, n.model.predict(n.x_test)["mean"]
    ),
    "one for each weight of the kernel": lambda printed, n: f"shape={tuple(n.layer.kernel.shape)}" in printed,
    "no loss": lambda _, n: n.model.compiled and n.model.loss is None,
    "the mean and the variance over 32 samples, with no loop": averages_the_samples,
    "r_hat, effective_samples, acceptance, divergences, step_size": lambda value, n: (
        set(value) == {"r_hat", "effective_samples", "acceptance", "divergences", "step_size"}
    ),
    "accuracy, nll and ece, averaged over the corruptions and severities": averages_the_severities,
}
