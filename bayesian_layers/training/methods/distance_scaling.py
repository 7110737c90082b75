"""A temperature and then distance scaling, which keeps the plain network calibrated when inputs shift."""

from bayesian_layers.calibration import fit_distance_scaling
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods.temperature import temperature


@METHODS.register("distance-scaling", any_likelihood=True, fits_own_noise=True)
def distance_scaling(job: Job) -> BayesianModel:
    model = temperature(job)
    fit_distance_scaling(model, job.batches("validation"), training_data=job.batches("train"))
    return model
