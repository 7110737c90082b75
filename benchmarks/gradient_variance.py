"""How noisy is the gradient under each estimator? All are measured at the same trained weights."""

import keras
import numpy as np
import tensorflow as tf
from _digits import Split, classifier, convnet, mlp, print_table, splits

import bayesian_layers as bl

ESTIMATORS = {
    "dense": {
        "reparameterization": lambda: mlp(bl.DenseReparameterization),
        "Flipout": lambda: mlp(bl.DenseFlipout),
        "local reparameterization": lambda: mlp(bl.DenseLocalReparameterization),
    },
    "convolutional": {
        "reparameterization": lambda: convnet(bl.Conv2DReparameterization, bl.DenseReparameterization),
        "Flipout": lambda: convnet(bl.Conv2DFlipout, bl.DenseFlipout),
    },
}


def variances(network: keras.Model, data: Split, batch_sizes: tuple[int, ...], repeats: int) -> list[float]:
    """Of the NLL's gradient in the first kernel's location, over batches and noise; the mean over entries."""
    kernel = next(layer.kernel for layer in network.layers if hasattr(layer, "kernel"))

    @tf.function(input_signature=[tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64)])
    def gradient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            nll = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, network(x)))
        return tape.gradient(nll, kernel)

    rng, (x, y) = np.random.default_rng(0), data
    batches = [rng.integers(len(y), size=(repeats, size)) for size in batch_sizes]
    return [np.var([gradient(x[rows], y[rows]) for rows in each], axis=0).mean() for each in batches]


def main(
    epochs: int = 100,
    repeats: int = 300,
    batch_sizes: tuple[int, ...] = (1, 16, 128, 1024),
    networks: tuple[str, ...] = tuple(ESTIMATORS),
) -> dict:
    keras.utils.set_random_seed(0)
    train, results = splits()[0], {}
    for kind in networks:
        trained = classifier(ESTIMATORS[kind]["Flipout"]())
        trained.fit(*train, epochs=epochs, verbose=0)
        for name, layers in ESTIMATORS[kind].items():
            network = keras.Sequential([keras.Input((64,)), *layers()])
            network.set_weights(trained.network.get_weights())
            results[f"{kind}, {name}"] = variances(network, train, batch_sizes, repeats)
    print_table("Gradient variance at batch size", batch_sizes, results)
    return results


if __name__ == "__main__":
    main()
