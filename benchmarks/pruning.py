"""Test accuracy on the digits against the share of weights removed."""

import functools
from collections import defaultdict

import numpy as np
from _digits import accuracy_and_nll, classifier, fresh_starts, mlp, print_table, splits

import bayesian_layers as bl
from bayesian_layers.variational import prune

SHARES = (0.0, 0.5, 0.75, 0.9, 0.95, 0.98)


def prune_at_random(model: bl.BayesianModel, share: float) -> None:
    for layer in model.network.layers:
        layer.kernel_weight.assign(0.0, 1e-30, where=np.random.random(layer.kernel.shape) < share)


def main(epochs: int = 100, seeds: int = 3, priors: tuple[str, ...] = ("normal",)) -> dict:
    (train, _, (x, y)), results = splits(), defaultdict(list)
    for prior in priors:
        layers = functools.partial(mlp, bl.DenseLocalReparameterization, (128,), prior=prior)
        model = classifier(layers())
        for _ in fresh_starts(model, layers, seeds):
            model.fit(*train, epochs=epochs, verbose=0)
            trained = model.get_weights()
            for name, remove in (("by signal-to-noise", prune), ("at random", prune_at_random)):
                accuracies = []
                for share in SHARES:
                    model.set_weights(trained)
                    remove(model, share)
                    accuracies.append(accuracy_and_nll(model.predictive(x), y)[0])
                results[f"{prior} prior, {name}"].append(accuracies)
    print_table("Test accuracy; removed", [f"{share:.0%}" for share in SHARES], results)
    return results


if __name__ == "__main__":
    main()
