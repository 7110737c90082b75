"""The plain network, recalibrated on the validation rows."""

from bayesian_layers.calibration import fit_temperature, fit_variance_scale
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register


@register("temperature", any_likelihood=True)
def temperature(job: Job) -> BayesianModel:
    """Temperature scaling (Guo et al., 2017); for regression, its counterpart, variance scaling."""
    model = job.plain()
    recalibrate = fit_temperature if model.likelihood.is_classification else fit_variance_scale
    recalibrate(model, job.dataset("validation"))
    return model
