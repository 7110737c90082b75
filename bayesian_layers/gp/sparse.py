"""The sparse variational Gaussian process."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise
from bayesian_layers.gp.base import Moments, squares, with_variance
from bayesian_layers.gp.variational import VariationalGP
from bayesian_layers.layers.maps import Shape
from bayesian_layers.posteriors.base import read

JITTER = 1e-6  # As a share of the prior variance.


@register
class SparseGP(VariationalGP):
    """A sparse variational Gaussian process, for large data sets and any likelihood.

    It summarises the data at M learned inducing points Z (Titsias, 2009; Hensman et al., 2015), and trains in
    mini-batches like any other layer.

    ```python
    layer = bl.gp.SparseGP(1, num_inducing=64)
    model = bl.BayesianModel(keras.Sequential([keras.Input((8,)), layer]), "gaussian")
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x, y, epochs=20)
    ```

    With LLᵀ = k(Z, Z), ψ(x) = k(x, Z) L⁻ᵀ and q(v) = N(m, S):

        mean(x) = ψ m,   variance(x) = ψ S ψᵀ + k(x, x) - ψψᵀ

    A step costs O(rows · M² + M³), in float64. Draws are pathwise (Wilson et al., 2020).

    Args:
        units: the number of outputs, which share the kernel and Z.
        num_inducing: M. The first `fit` standardises the inputs, and places Z among them.
        kernel: a name or an object from `bl.kernels`.
        num_features: the number of random features behind the draws. Training, means and variances do not
            depend on it.
        posterior: `"full"`, one full covariance S that the outputs share; or `"diagonal"`, which is cheaper.
        initial_scale: the standard deviation of q(v) at the start of training.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def __init__(
        self,
        units: int,
        *,
        num_inducing: int = 128,
        kernel: Any = "rbf",
        num_features: int = 1024,
        posterior: str = "full",
        initial_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, posterior, initial_scale, kernel=kernel, num_features=num_features, **kwargs)
        require_count(num_inducing=num_inducing)
        self.set_options(num_inducing=num_inducing)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.inducing_points = self.add_weight(
            (self.num_inducing, input_shape[-1]),
            self._first_points,
            name="inducing_points",
            autocast=False,
        )
        self.build_weights(self.num_inducing)

    def _first_points(self, shape: Shape, dtype: Any = "float32") -> tf.Tensor:
        return keras.initializers.RandomNormal(stddev=1.0, seed=self.seed or 0)(shape, dtype)

    @property
    def needs_adapting(self) -> bool:
        if not self.built:
            return super().needs_adapting
        points = self.inducing_points.numpy()
        return super().needs_adapting and np.allclose(points, self._first_points(points.shape), atol=1e-5)

    def adapt_to_inputs(self, sample: Any) -> None:
        self.adapt(np.reshape(sample, (-1, np.shape(sample)[-1])))

    def adapt(self, x: Any) -> None:
        """Standardises the inputs, and places the inducing points at their k-means centres.

        The first `fit` does this itself. Call it before a training loop of your own, or before Keras's own
        `fit` on a generator.

        Args:
            x: a sample of this layer's own inputs, `[rows, width]`.
        """
        x = np.asarray(x, np.float64)
        if x.ndim != 2 or not np.isfinite(x).all():
            raise ValueError(f"Expected finite inputs of shape (rows, width). Received: shape {x.shape}")
        if not self.built:
            self.build((None, x.shape[1]))
        self.covariance.bind(x.shape[1])
        if not self.raw_scale.numpy().any():  # A trained kernel is in the present units.
            self.fit_scaling(x)
        self.place_points(self.scaled(x))

    def place_points(self, x: np.ndarray) -> None:
        """Moves Z to the k-means centres of `scaled` inputs, measured in the kernel's length scales."""
        from sklearn.cluster import KMeans

        points, distinct = self._first_points(self.inducing_points.shape).numpy(), np.unique(x, axis=0)
        if len(distinct) > self.num_inducing:
            scale = self.covariance.length_scale.numpy()
            distinct = KMeans(self.num_inducing, random_state=0).fit(x / scale).cluster_centers_ * scale
        points = x.mean(0) + x.std(0) * points  # For those that too few rows leave over.
        points[: len(distinct)] = distinct
        self.inducing_points.assign(points)

    def inducing_root(self) -> tf.Tensor:
        """L, in float64."""
        gram = self.covariance.matrix(read(self.inducing_points))
        jitter = JITTER * tf.reduce_mean(tf.linalg.diag_part(gram))
        return tf.linalg.cholesky(gram + jitter * tf.eye(self.num_inducing, dtype=tf.float64))

    def project(self, rows: tf.Tensor, lower: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """ψ, `[rows, M]`, and the variance that Z leaves unexplained, `[rows, 1]`, of `scaled` rows."""
        cross = self.covariance.matrix(rows, read(self.inducing_points))
        basis = tf.transpose(tf.linalg.triangular_solve(lower, tf.transpose(cross)))
        return basis, tf.cast(
            tf.nn.relu(self.covariance.diagonal(rows)[:, None] - squares(basis)), tf.float32
        )

    def draw(self, rows: tf.Tensor, noise: Noise, joint: bool) -> Moments:
        rows, lower = self.input_scaling.apply(rows), self.inducing_root()
        basis, unexplained = self.project(rows, lower)
        mean, variance, deviation = self.combine(tf.cast(basis, tf.float32), noise, joint, unexplained)
        if joint:  # A prior function, less what its values at Z say about it.
            here, there = (
                tf.cast(self.random_features.features(x), tf.float64)
                for x in (rows, read(self.inducing_points))
            )
            loadings = tf.cast(here - basis @ tf.linalg.triangular_solve(lower, there), tf.float32)
            loadings = with_variance(loadings, squares(loadings), unexplained)
            deviation += loadings @ noise.normal([self.num_features, self.units])
        return mean, variance, deviation
