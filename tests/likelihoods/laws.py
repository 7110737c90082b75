"""Each likelihood beside the SciPy distribution that its documentation says the network's outputs mean."""

import numpy as np
import tensorflow as tf
from scipy import special, stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

L = bl.likelihoods


def softplus(raw):
    return np.logaddexp(0, raw)


class Mixed:
    """A weighted mixture of frozen SciPy distributions."""

    def __init__(self, parts, weights=None):
        self.parts, self.weights = parts, np.full(len(parts), 1 / len(parts)) if weights is None else weights

    def _average(self, function):
        return sum(weight * function(part) for weight, part in zip(self.weights, self.parts, strict=True))

    def cdf(self, y):
        return self._average(lambda part: part.cdf(y))

    def pdf(self, y):
        return self._average(lambda part: part.pmf(y) if hasattr(part, "pmf") else part.pdf(y))

    def mean(self):
        return self._average(lambda part: part.mean())

    def var(self):
        return self._average(lambda part: part.var() + part.mean() ** 2) - self.mean() ** 2


def negative_binomial(mean, spread):
    return stats.nbinom(spread**-2, 1 / (1 + spread**2 * mean))


class Hurdle:
    def __init__(self, mean, spread, rate, is_gamma=True):
        self.zero = stats.poisson(rate).pmf(0)
        log_normal = stats.lognorm(np.log1p(spread**2) ** 0.5, scale=mean / np.hypot(1, spread))
        self.amount = stats.gamma(spread**-2, scale=mean * spread**2) if is_gamma else log_normal

    def cdf(self, y):
        return (y >= 0) * (self.zero + (1 - self.zero) * self.amount.cdf(y))

    def pdf(self, y):
        return np.exp(self.logpdf(y))

    def logpdf(self, y):
        return np.where(y == 0, np.log(self.zero), np.log1p(-self.zero) + self.amount.logpdf(y + (y == 0)))

    def ppf(self, level):
        return self.amount.ppf(np.maximum(level - self.zero, 0) / (1 - self.zero))

    def std(self):
        return self.var() ** 0.5

    def mean(self):
        return (1 - self.zero) * self.amount.mean()

    def var(self):
        return (1 - self.zero) * self.amount.moment(2) - self.mean() ** 2


def hurdle(o, is_gamma):
    rate = 0.8 * np.exp(o[2])
    return Hurdle(3 * np.exp(o[0]) * rate / (1 - np.exp(-rate)), softplus(o[1]) + LEAST, rate, is_gamma)


def mixture(o):
    locations = o[:2] + special.ndtri([0.25, 0.75])
    parts = [stats.norm(5 + 2 * m, 2 * (softplus(s) + 1e-3)) for m, s in zip(locations, o[2:4], strict=True)]
    return Mixed(parts, special.softmax(o[4:]))


def two_quantiles(o):
    """A logistic distribution is the one that two quantiles leave."""
    gap = 2 * special.ndtri(0.8) * softplus(o[0])
    return stats.logistic(5 + 2 * (o[1] - gap / 2), gap / special.logit(0.8))


class UsersLaplace(L.Likelihood):
    def units(self, targets=1):
        return 2 * targets

    def distribution(self, parameters):
        loc, raw_scale = tf.split(parameters, 2, -1)
        return tfd.Independent(tfd.Laplace(loc, tf.nn.softplus(raw_scale)), 1)


class UsersGeometric(L.Likelihood):
    def distribution(self, parameters):
        return tfd.Geometric(logits=-parameters)


class UsersBeta(L.Likelihood):
    def units(self, targets=1):
        return 2

    def distribution(self, parameters):
        return tfd.Beta(1 + tf.exp(parameters[..., 0]), 1 + tf.exp(parameters[..., 1]))


UNITS = {"target_mean": 5, "target_scale": 2}
LEAST = 3e-3
LAWS = {
    "gaussian": (lambda: L.Gaussian(0.7, **UNITS), lambda o: stats.norm(5 + 2 * o[0], 0.7)),
    "heteroscedastic": (
        lambda: L.Heteroscedastic(**UNITS),
        lambda o: stats.norm(5 + 2 * o[0], 2 * softplus(o[1])),
    ),
    "multivariate-normal": (
        lambda: L.MultivariateNormal(**UNITS),
        lambda o: stats.norm(5 + 2 * o[0], 2 * softplus(o[1])),
    ),
    "student-t": (
        lambda: L.StudentT(**UNITS),
        lambda o: stats.t(2.05 + 4 * softplus(o[2]), 5 + 2 * o[0], 2 * softplus(o[1])),
    ),
    "mixture": (lambda: L.MixtureNormal(2, **UNITS), mixture),
    "quantiles": (lambda: L.Quantiles([0.2, 0.8], **UNITS), two_quantiles),
    "poisson": (L.Poisson, lambda o: stats.poisson(np.exp(o[0]))),
    "negative-binomial": (
        lambda: L.NegativeBinomial(target_scale=300),
        lambda o: negative_binomial(300 * np.exp(o[0]), softplus(o[1]) + LEAST),
    ),
    "gamma": (
        lambda: L.Gamma(target_scale=3),
        lambda o: stats.gamma((spread := softplus(o[1]) + LEAST) ** -2, scale=3 * np.exp(o[0]) * spread**2),
    ),
    "log-normal": (
        lambda: L.LogNormal(target_scale=3),
        lambda o: stats.lognorm(softplus(o[1]) + LEAST, scale=3 * np.exp(o[0])),
    ),
    "hurdle": (lambda: L.Hurdle(target_scale=3, target_rate=0.8), lambda o: hurdle(o, True)),
    "hurdle of a log-normal": (
        lambda: L.Hurdle(amounts="log-normal", target_scale=3, target_rate=0.8),
        lambda o: hurdle(o, False),
    ),
    "user's Laplace": (UsersLaplace, lambda o: stats.laplace(o[0], softplus(o[1]))),
    "user's geometric": (UsersGeometric, lambda o: stats.geom(special.expit(-o[0]), loc=-1)),
    "user's beta": (UsersBeta, lambda o: stats.beta(1 + np.exp(o[0]), 1 + np.exp(o[1]))),
}
COUNTS = ("poisson", "negative-binomial", "user's geometric")
