"""What the diversity penalties do to the four members of a BatchEnsemble or rank-1 network, on the digits."""

import functools
import itertools
from collections import defaultdict

from _digits import accuracy_and_nll, classifier, fresh_starts, mlp, print_table, splits

import bayesian_layers as bl
from bayesian_layers.variational import FunctionDiversity, WeightDiversity

KINDS = {"weights": WeightDiversity, "functions": FunctionDiversity}


def main(
    epochs: int = 30,
    seeds: int = 3,
    families: tuple[str, ...] = ("BatchEnsemble", "Rank1"),
    weights: tuple[float, ...] = (0.1, 1.0),
    validation: bool = False,
) -> dict:
    data, results = splits(), defaultdict(list)
    x, y = data[1 if validation else 2]
    penalties = {"no penalty": []} | {
        f"{name} at {weight:g}": [kind(weight)] for name, kind in KINDS.items() for weight in weights
    }
    for family, name in itertools.product(families, penalties):
        layers = functools.partial(mlp, getattr(bl, f"Dense{family}"))
        model = classifier(layers(), penalties=penalties[name])
        for _ in fresh_starts(model, layers, seeds):
            model.fit(*data[0], epochs=epochs, verbose=0)
            members = model.predictive(x, samples=4)  # One draw of each.
            spread = [
                metric()(y, members) for metric in (bl.metrics.Disagreement, bl.metrics.PairwiseDivergence)
            ]
            results[f"{family}, {name}"].append([*map(float, spread), *accuracy_and_nll(members, y)])
    print_table(
        "Validation set" if validation else "Test set",
        ["Disagreement", "Pairwise KL", "Accuracy", "NLL"],
        results,
    )
    return results


if __name__ == "__main__":
    main()
