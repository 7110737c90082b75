"""I-BLM against the default initialisation: test accuracy and NLL on the digits as training goes on."""

import itertools
from collections import defaultdict

from _digits import accuracy_and_nll, classifier, convnet, fresh_starts, mlp, print_table, splits

import bayesian_layers as bl
from bayesian_layers.variational import initialize_iblm

NETWORKS = {
    "dense": lambda: mlp(bl.DenseFlipout, (64, 64)),
    "convolutional": lambda: convnet(bl.Conv2DFlipout, bl.DenseFlipout),
}


def main(
    epochs: tuple[int, ...] = (0, 1, 10), seeds: int = 3, networks: tuple[str, ...] = tuple(NETWORKS)
) -> tuple[dict, dict]:
    train, _, (x, y) = splits()
    accuracy, nll = defaultdict(list), defaultdict(list)
    for kind in networks:
        model = classifier(NETWORKS[kind]())
        for start in ("default", "I-BLM"):
            for seed in fresh_starts(model, NETWORKS[kind], seeds):
                if start == "I-BLM":
                    initialize_iblm(model, *train, seed=seed)
                scores = []
                for done, until in itertools.pairwise((0, *epochs)):
                    if until > done:
                        model.fit(*train, initial_epoch=done, epochs=until, verbose=0)
                    scores.append(accuracy_and_nll(model.predictive(x), y))
                for table, values in zip((accuracy, nll), zip(*scores, strict=True), strict=True):
                    table[f"{kind}, {start}"].append(values)
    print_table("Test accuracy after epoch", epochs, accuracy)
    print_table("Test NLL after epoch", epochs, nll)
    return accuracy, nll


if __name__ == "__main__":
    main()
