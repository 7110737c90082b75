"""Ways to get a posterior for an ordinary Keras network. Each returns a new `BayesianModel`.

Here a plain model is a `BayesianModel` whose network has only ordinary Keras layers.
"""

from bayesian_layers.inference._collector import SampleCollector
from bayesian_layers.inference._distill import distill
from bayesian_layers.inference._hmc import hmc
from bayesian_layers.inference._hyper_ensemble import hyper_ensemble
from bayesian_layers.inference._ivon import IVON
from bayesian_layers.inference._laplace import laplace
from bayesian_layers.inference._mile import mile
from bayesian_layers.inference._refit_noise import refit_noise
from bayesian_layers.inference._sghmc import CyclicalSGHMC
from bayesian_layers.inference._sgld import SGLD
from bayesian_layers.inference._svgd import svgd
from bayesian_layers.inference._swag import SWAG

__all__ = [
    "IVON",
    "SGLD",
    "SWAG",
    "CyclicalSGHMC",
    "SampleCollector",
    "distill",
    "hmc",
    "hyper_ensemble",
    "laplace",
    "mile",
    "refit_noise",
    "svgd",
]
