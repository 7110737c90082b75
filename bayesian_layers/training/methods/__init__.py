"""What each name given to `--method`, or to an estimator's `method`, does. Each has a file here.

A method is a function from a `Job` to a trained `BayesianModel`:

    @METHODS.register("last-layer")
    def last_layer(job: Job) -> BayesianModel:
        return job.fit(job.wrap(job.network("last-layer")))

Its file is imported only when it is chosen, so `--help` needs no TensorFlow. A file whose name starts with an
underscore holds what a family of methods shares.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bayesian_layers._registry import Registry

if TYPE_CHECKING:
    from bayesian_layers.data import Dataset
    from bayesian_layers.training.defaults import Planner
    from bayesian_layers.training.job import Job


@dataclasses.dataclass(frozen=True)
class Method:
    """How to get one method's model, and where the method applies. `register` takes all but `train`.

    Attributes:
        train: makes the trained `BayesianModel`. After a kill it is called again from the top: each
            `job.fit` inside it resumes or reloads, and everything else runs anew, so it must be seeded.
        defaults: the method's own rules, which `defaults.py` runs after those that all methods share.
        ood_score: the method's one out-of-distribution score for classes. Regression uses `variance`.
        tasks: the tasks that it fits.
        models: the architectures (`mlp`, `lenet`, `wrn`, `bert`) that it fits; None for all.
        tables_only: whether its rows must be flat.
        distributed: False if it works outside `fit`; other strategies and `--augmix` are then refused.
        any_likelihood: whether it takes other likelihoods than the Gaussian and the categorical one.
        cross_validates: whether it cuts its own folds from the rows, and chooses its regularisation on them.
        tries_new_groups: whether it fills `job.trials` for new groups, so that no trial model is needed.
        fine_tunes_backbone: whether `--pretrained` gives it the backbone itself, and not its features.
        fits_own_noise: whether a regression's noise is to be left as the method has it.
        check: given the method's name and the data, raises `ValueError` if it cannot do them.
    """

    train: Callable[["Job"], Any]
    _: dataclasses.KW_ONLY
    defaults: Callable[["Planner"], None] | None = None
    ood_score: str = "confidence"
    tasks: tuple[str, ...] = ("classification", "regression")
    models: tuple[str, ...] | None = None
    tables_only: bool = False
    distributed: bool = True
    any_likelihood: bool = False
    cross_validates: bool = False
    tries_new_groups: bool = False
    fine_tunes_backbone: bool = False
    fits_own_noise: bool = False
    check: Callable[[str, "Dataset"], None] | None = None


METHODS: Registry[Method] = Registry("methods", __name__, describe=Method)
