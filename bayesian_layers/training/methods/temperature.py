"""Temperature scaling (Guo et al., 2017); for regression, its counterpart, variance scaling."""

from bayesian_layers.calibration import VarianceScale, fit_temperature, fit_variance_scale
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.noise import allowance


@METHODS.register("temperature", any_likelihood=True, fits_own_noise=True)
def temperature(job: Job) -> BayesianModel:
    model = job.plain()
    if job.dataset.validation is job.dataset.train:  # `train_on_all` fits it, to out-of-fold answers.
        return model
    if model.likelihood.is_classification:
        fit_temperature(model, job.batches("validation"))
    else:
        factor = fit_variance_scale(model, job.batches("validation")).factor
        model.attach(VarianceScale(factor * float(allowance(model, job.dataset).mean()) ** 2))
    return model
