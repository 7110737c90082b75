import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.model.objective import Step
from bayesian_layers.predictive import Parameters

X = np.random.default_rng(0).normal(size=(11, 4)).astype("float32")
Y = np.arange(11) % 2  # The third class is absent.
SCORES = {
    "one-vs-all": scipy.special.expit,
    "one-vs-all-distance": lambda z: 2 * scipy.special.expit(z),
    "duq": np.exp,
}


@pytest.mark.parametrize("name", SCORES)
def test_scores_train_by_binary_losses_and_predict_normalised(name):
    likelihood, z = bl.likelihoods.base.get(name), -np.abs(X[:, :3])
    scores, chosen = SCORES[name](np.float64(z)), np.eye(3, dtype=bool)[Y]
    parameters = likelihood.parameters(tf.constant(z[:, None]))
    expected = np.log(np.where(chosen, scores, 1 - scores)).sum(1)
    np.testing.assert_allclose(likelihood.log_prob(parameters, tf.constant(Y))[:, 0], expected, rtol=1e-4)
    predictive, normalised = (
        bl.Predictive(likelihood, Parameters(parameters)),
        scores / scores.sum(1)[:, None],
    )
    np.testing.assert_allclose(predictive.mean, normalised, rtol=1e-5)
    np.testing.assert_allclose(predictive.confidence, scores.max(1), rtol=1e-5)
    np.testing.assert_allclose(predictive.log_prob(Y), np.log(normalised[chosen]), rtol=1e-5)


@pytest.mark.parametrize("name", [*SCORES, "categorical"])
def test_distance_logits_keep_finite_gradients_on_a_centre_and_far_away(name):
    head, likelihood = bl.distance.DistanceLogits(3), bl.likelihoods.base.get(name)
    head.build((None, 4))
    centres = head.centres.numpy()
    x = np.vstack([centres, centres, 1e4 * X[:3]])
    with tf.GradientTape() as tape:
        z = head(x)
        loss = likelihood.log_prob(
            likelihood.parameters(z[:, None]), tf.constant([0, 1, 2, 1, 2, 0, 0, 1, 2])
        )
    np.testing.assert_allclose(z, -np.linalg.norm(x[:, None] - centres, axis=-1), rtol=1e-5, atol=1e-5)
    assert np.isfinite(loss).all() and np.isfinite(tape.gradient(loss, head.centres.value)).all()


def duq_network(*below):
    head = bl.distance.DUQ(3, centroid_size=2, length_scale=0.7, momentum=0.9, seed=0)
    return keras.Sequential([keras.Input((4,)), *below, head]), head


@pytest.mark.parametrize("distributed", [False, True])
def test_centroids_are_moving_averages_over_the_whole_batch(distributed, two_replicas):
    with (two_replicas if distributed else tf.distribute.get_strategy()).scope():
        network, head = duq_network()
        model = bl.BayesianModel(network, "duq")
        model.compile(keras.optimizers.SGD(0.0), penalties=[bl.distance.DUQTraining()] if distributed else [])
    counts, member = head.counts.numpy(), np.eye(3)[Y]
    sums = head.centroids.numpy() * counts
    for _ in range(2):
        counts = 0.9 * counts + 0.1 * member.sum(0)[:, None]
        sums = 0.9 * sums + 0.1 * np.einsum("rk,ri,ikd->kd", member, X, head.kernel.numpy())
    model.fit(X, Y, epochs=2, verbose=0)
    np.testing.assert_allclose(head.centroids.numpy(), sums / counts, atol=1e-6)


@pytest.mark.parametrize("marked", [False, True])
def test_the_gradient_penalty_is_two_sided_and_taken_at_the_marked_point(marked):
    network, head = duq_network(
        keras.layers.Rescaling(3.0), *([bl.distance.PenaltyPoint()] if marked else [])
    )
    head.trainable, kernel = False, head.kernel.numpy()
    differences = np.einsum("ri,ikd->rkd", 3 * X, kernel) - head.centroids.numpy()
    scores = np.exp(-np.mean(differences**2, -1) / (2 * 0.7**2))
    gradient = np.einsum("rk,rkd,ikd->ri", scores, differences, kernel) / (2 * 0.7**2) * (1 if marked else 3)
    step = Step(network, bl.likelihoods.RadialScores(), tf.constant(X), tf.constant(Y), tf.ones(11), None)
    expected = 0.5 * np.mean((np.linalg.norm(gradient, axis=1) - 1) ** 2)
    assert float(bl.distance.DUQTraining(0.5)(step)) == pytest.approx(expected, rel=1e-4)


def test_mistakes_are_named():
    def penalise(x, *layers):
        network = keras.Sequential(list(layers))
        bl.distance.DUQTraining()(
            Step(network, bl.likelihoods.RadialScores(), tf.constant(x), tf.constant(Y), tf.ones(11), None)
        )

    with pytest.raises(ValueError, match="one `DUQ` head"):
        penalise(X, keras.layers.Dense(3))
    with pytest.raises(ValueError, match="PenaltyPoint"):
        penalise(Y, keras.layers.Embedding(2, 4), bl.distance.DUQ(3))
    with pytest.raises(ValueError, match="momentum"):
        bl.distance.DUQ(3, momentum=1.0)


def test_training_that_would_not_move_the_centroids_is_refused():
    network, _ = duq_network()
    network.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match="centroids"):
        network.fit(X, Y, verbose=0)
    with pytest.raises(ValueError, match="centroids"), tf.GradientTape():
        network(X, training=True)
