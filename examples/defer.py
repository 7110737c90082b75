"""Send the least certain breast-cancer cases to a person, and act on the rest by what a mistake costs."""

from collections import defaultdict
from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, new_figure, plot_curves, print_table, save
from sklearn.datasets import load_breast_cancer

import bayesian_layers as bl
from bayesian_layers.decisions import Deferral, LeastCost

BUDGETS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)
# Rows: truly malignant, truly benign. Columns: treat, discharge, refer to a specialist. Made-up costs.
COSTS = np.array([[0, 50, 1], [5, 0, 1]])


def main(seeds: int = 5, epochs: int = 60, out: Path = FIGURES) -> dict[str, list]:
    x, y = load_breast_cancer(return_X_y=True)
    errors, costs, deferred = defaultdict(list), defaultdict(list), []
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        train, validation, test = np.split(np.random.permutation(len(y)), [229, 369])
        scale = keras.layers.Normalization(mean=x[train].mean(axis=0), variance=x[train].var(axis=0))
        layers = [keras.Input((30,)), scale, bl.DenseRank1(32, activation="relu"), bl.DenseRank1(2)]
        model = bl.BayesianModel(keras.Sequential(layers), "categorical")
        model.compile("adam")
        model.fit(x[train], y[train], epochs=epochs, verbose=0)

        held_out, predictive = model.predictive(x[validation]), model.predictive(x[test])
        answers = np.argmax(predictive.mean, axis=1)
        wrong = answers != y[test]
        rules = [Deferral.fit(held_out, budget=budget) for budget in BUDGETS]
        accepted = [rule.outputs(predictive)["accept"].numpy() for rule in rules]
        errors["defer the least confident"].append([wrong[rows].mean() for rows in accepted])
        errors["defer at random (expected)"].append([wrong.mean()] * len(BUDGETS))
        deferred.append(1 - accepted[2].mean())

        costs["the likeliest class"].append(COSTS[y[test], answers].mean())
        costs["refer everyone"].append(COSTS[y[test], 2].mean())
        for name, quantile in (("least expected cost", None), ("least 95% quantile of cost", 0.95)):
            model.attach(LeastCost(COSTS, quantile=quantile))  # Now saved and exported with the model.
            costs[name].append(COSTS[y[test], model.predict(x[test], verbose=0)["action"]].mean())

    at_budget = {name: [100 * curve[2] for curve in curves] for name, curves in errors.items()}
    print_table("Test errors among answered cases (%), with a review budget of 10%", at_budget, 2)
    print_table("Share of test cases deferred", {"budget 0.1": deferred})
    print_table("Cost for each test case", costs)
    figure, (left, right) = new_figure(2)
    plot_curves(left, BUDGETS, errors, xlabel="Review budget", ylabel="Error rate of the answered cases")
    right.barh(list(costs), [np.mean(values) for values in costs.values()])
    right.set(xlabel="Mean cost for each case")
    save(figure, out / "defer.png")
    return {**at_budget, **costs}


if __name__ == "__main__":
    main()
