"""Penalties that push the members of a BatchEnsemble or rank-1 network apart."""

import dataclasses

import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._compat.private import layers_of
from bayesian_layers._config import Configurable, register
from bayesian_layers._draws.sampling import ensemble_size_of
from bayesian_layers._inputs.batch import rows_in
from bayesian_layers.layers.rank1 import Rank1
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model.objective import Step
from bayesian_layers.posteriors.base import read


@dataclasses.dataclass(eq=False)
class _Diversity(Configurable):
    weight: float = 0.1

    def __post_init__(self) -> None:
        require_positive(weight=self.weight)

    def _members(self, step: Step) -> int:
        members = ensemble_size_of(step.network)
        if members < 2 or not layers_of(step.network, Rank1):
            raise ValueError(
                f"Expected BatchEnsemble or rank-1 layers with two or more members for "
                f"{type(self).__name__}, but '{step.network.name}' has none. Use those, or drop the penalty."
            )
        return members


@register
class WeightDiversity(_Diversity):
    """A penalty that pushes apart the factors of a BatchEnsemble or rank-1 network's members.

    Pass it to `BayesianModel.compile(penalties=...)`. The term is the mean cosine between two members'
    factors, over all pairs and over each layer's input and output vectors. Of random factors the mean is
    used. A vector of one entry has no direction, and is left out.

    Args:
        weight: multiplies the term.
    """

    def __call__(self, step: Step) -> tf.Tensor:
        self._members(step)
        vectors = []
        for layer in layers_of(step.network, Rank1):
            factors, inputs = read(layer.factors), layer.input_channels
            vectors += [part for part in (factors[:, :inputs], factors[:, inputs:]) if part.shape[1] > 1]
        return self.weight * tf.reduce_mean([_mean_over_pairs(_cosines(part)) for part in vectors] or [0.0])


@register
class FunctionDiversity(_Diversity):
    """A penalty that pushes apart the predictions of a BatchEnsemble or rank-1 network's members.

    Pass it to `BayesianModel.compile(penalties=...)`. The term is the mean cosine between two members'
    predictive distributions, over all pairs and rows.

    For classes that is the cosine of the probability vectors. With three or more classes the true one is left
    out (Pang et al., 2019), so that members are rewarded for making different mistakes, not for making more.
    For regression it is the cosine of two Normal densities, exp(-(mean_i - mean_j)² / 4v), where v is the
    members' mean noise variance, held constant. Under `split_batch` it takes one more pass, of all members on
    one member's rows.

    With two classes, or in regression, members can differ on the batch only by fitting it less well, so keep
    `weight` small there.

    Args:
        weight: multiplies the term.
    """

    def __call__(self, step: Step) -> tf.Tensor:
        members, likelihood = self._members(step), step.likelihood
        y, outputs = step.y, step.outputs
        if step.split_batch:
            rows = (rows_in(step.x) + members - 1) // members
            x, y = tf.nest.map_structure(lambda value: value[:rows], (step.x, y))
            outputs = step.forward(x, all_members=True)
        parameters = likelihood.parameters(outputs)

        def members_last(values: tf.Tensor) -> tf.Tensor:
            """`[rows, passes · members, ..., width]` → `[rows, passes, ..., members, width]`."""
            passes = tf.stack(tf.split(values, values.shape[1] // members, 1), 1)
            return tf.experimental.numpy.moveaxis(passes, 2, -2)

        if likelihood.is_classification:
            similarity = _cosines(
                members_last(_rival_probabilities(likelihood, y, likelihood.mean(parameters)))
            )
        else:
            variance = tf.stop_gradient(tf.reduce_mean(likelihood.variance(parameters), 1, keepdims=True))
            means = members_last(likelihood.mean(parameters) * tf.math.rsqrt(4 * variance))
            similarity = tf.exp(-tf.reduce_sum(tf.square(means[..., None, :] - means[..., None, :, :]), -1))
        return self.weight * _mean_over_pairs(similarity)


def _rival_probabilities(likelihood: Likelihood, y: tf.Tensor, means: tf.Tensor) -> tf.Tensor:
    """`[rows, members, ..., classes]`, in proportion, with 0 for the row's class if two others remain."""
    probabilities = likelihood.class_probabilities(means)
    classes = probabilities.shape[-1]
    if classes < 3:
        return probabilities
    labels = tf.argmax(likelihood.targets(y, means.shape[:1] + means.shape[2:]), -1)
    rivals = probabilities * (1 - tf.one_hot(labels, classes))[:, None]
    return rivals / tf.stop_gradient(tf.reduce_max(rivals, -1, keepdims=True) + 1e-18)  # Squares underflow.


def _cosines(vectors: tf.Tensor) -> tf.Tensor:
    """`[..., members, width]` → `[..., members, members]`."""
    units = tf.math.l2_normalize(vectors, -1)
    return tf.matmul(units, units, transpose_b=True)


def _mean_over_pairs(similarity: tf.Tensor) -> tf.Tensor:
    members = similarity.shape[-1]
    return tf.reduce_mean(similarity * (1 - tf.eye(members))) * (members / (members - 1))
