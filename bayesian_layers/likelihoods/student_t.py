"""Student's t, for targets with heavy tails."""

from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_positive
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods import distributions
from bayesian_layers.likelihoods.numeric import RealValued, positive


@LIKELIHOODS.register("student-t")
class StudentT(RealValued):
    """For numbers with outliers, which pull the fit far less than under a Gaussian.

    Its name is `"student-t"`. The network outputs the locations, then the scales, then the degrees of
    freedom, the last two before a softplus. The degrees of freedom are kept above 2, so that the variance is
    finite.

    Args:
        df: fixes the degrees of freedom, and the network then outputs none. At 2 or fewer there is no finite
            variance, and `variance` holds that of a Normal with the same quartiles. At 1 or fewer there is no
            mean, and `mean` holds the median.
        **kwargs: `target_mean`, `target_scale` and `ignore_nan`, as in `Gaussian`.
    """

    def __init__(self, *, df: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(df=df)
        self.df = None if df is None else float(df)
        self.per_target, self.has_variance = (3, True) if df is None else (2, df > 2)

    def standard_parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        loc, scale, *df = tf.split(self.by_target(outputs), self.per_target, -1)
        return loc, positive(scale), 2.05 + 4 * tf.nn.softplus(df[0]) if df else self.df * tf.ones_like(loc)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        loc, scale, df = tf.unstack(parameters, axis=-1)
        return distributions.StudentT(df, loc, scale)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "df": self.df}
