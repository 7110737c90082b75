"""Stochastic-gradient Langevin dynamics (Welling and Teh 2011)."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import is_under_xla, variable_index
from bayesian_layers._config import register
from bayesian_layers.inference._prior import WeightPrior

MEMORY = 0.999  # Of the preconditioner. It is long, so that the step hardly depends on the position.


@register
class SGLD(keras.optimizers.Optimizer):
    """An optimizer that samples the posterior in mini-batches: stochastic-gradient Langevin dynamics.

    It adds noise to each step, and a `SampleCollector` keeps the weights that it visits (Welling and Teh,
    2011).

    ```python
    model = bl.BayesianModel(bl.models.mlp((8,), 3), "categorical")
    model.compile(bl.inference.SGLD(1e-3, num_examples=len(x)))
    collector = bl.inference.SampleCollector(burn_in=200, thin=20)
    model.fit(x, y, epochs=100, callbacks=[collector])
    posterior = collector.posterior()
    ```

    The loss must be the mean NLL, as a `BayesianModel`'s is. Regularizers in it act as further priors.

        θ ← θ - h g + sqrt(2 h T / N) ξ,    g = ∇(loss - log prior / N),    ξ ~ N(0, I)

    Args:
        learning_rate: a number or a schedule.
        num_examples: N, the number of training rows.
        temperature: T. 1 samples the posterior, and less a sharper one.
        prior_scale: one standard deviation for the Normal prior of every weight, in place of `prior_gain`.
        prior_gain: kernels have a Normal prior of scale `prior_gain` · sqrt(2 / fan-in), and other weights of
            scale 1. By default it is 1 for a regression, and 3 for classes or where the loss does not say
            which it is, as in a training loop of your own.
        precondition: divide the learning rate by the running root mean square of each tensor's gradient
            (after Wenzel et al., 2020), so that rates are like Adam's. If False, h is the learning rate
            itself.
        seed: seeds ξ, which is the same on all replicas. Give each chain its own.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        *,
        num_examples: int,
        temperature: float = 1.0,
        prior_scale: float | None = None,
        prior_gain: float | None = None,
        precondition: bool = True,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        require_count(num_examples=num_examples)
        self._prior = WeightPrior(prior_scale, prior_gain)
        if not 0 <= temperature < float("inf"):
            raise ValueError(f"Expected a `temperature` of zero or more. Received: {temperature!r}")
        self.num_examples, self.temperature, self.prior_scale = num_examples, temperature, prior_scale
        self.prior_gain, self.precondition, self.seed = prior_gain, precondition, seed
        self.has_own_prior = self._prior.is_in_users_units

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._precisions = tuple(self._prior.precisions(variables))
            self._mean_squares = [
                self.add_variable((), name=f"mean_square_{i}") for i in range(len(variables))
            ]

    def is_sampling(self, step: Any) -> Any:
        """Whether the update numbered `step`, from 0, adds noise."""
        return True

    def update_step(self, gradient: Any, variable: Any, learning_rate: tf.Tensor) -> None:
        index, step = variable_index(self, variable), tf.cast(self.iterations, tf.int64)
        gradient = tf.convert_to_tensor(gradient) + self._precisions[index] / self.num_examples * variable
        rate = tf.cast(learning_rate, variable.dtype)
        if self.precondition:
            square = MEMORY * self._mean_squares[index] + (1 - MEMORY) * tf.reduce_mean(tf.square(gradient))
            self.assign(self._mean_squares[index], square)
            # The floor is for a tensor that starts at 0 with no gradient: the prior alone gives about 1 / N.
            unbiased = square / (1 - MEMORY ** tf.cast(step + 1, square.dtype))
            rate /= tf.sqrt(unbiased) + 1 / self.num_examples
        seed = tf.stack([tf.constant((self.seed << 20) + index, tf.int64), step])
        generator = "threefry" if is_under_xla() else "auto_select"  # XLA's default takes six times as long.
        noise = tf.random.stateless_normal(variable.shape, seed, dtype=variable.dtype, alg=generator)
        temperature = self.temperature * tf.cast(self.is_sampling(step), variable.dtype)
        kick = tf.sqrt(2 * temperature / self.num_examples * rate) * noise
        self.assign_add(variable, self.displacement(index, step, rate * gradient, kick))

    def displacement(self, index: int, step: tf.Tensor, drift: tf.Tensor, kick: tf.Tensor) -> tf.Tensor:
        """The change of variable `index`, from h g and sqrt(2 h T / N) ξ."""
        return kick - drift

    def get_config(self) -> dict[str, Any]:
        names = ("num_examples", "temperature", "prior_scale", "prior_gain", "precondition", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """A chain that was saved without a gain goes on under the gain of 1 that it had."""
        older = {"prior_gain": 1.0} if config.get("prior_scale") is None else {}
        return super().from_config(older | config, custom_objects)
