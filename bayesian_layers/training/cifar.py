"""`--recipe cifar`: the settings behind the published WRN-28-10 results of Uncertainty Baselines.

Nado et al. (2021), `baselines/cifar`. A method with no published settings trains as the plain network does.
"""

import math
from typing import Any

from bayesian_layers import posteriors, priors

Settings = dict[str, Any]  # Fields of a `Plan`.


def _plan(
    epochs: int, batch_size: int, base_rate: float, milestones: tuple[int, ...], **more: Any
) -> Settings:
    return {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": base_rate * batch_size / 128,
        "warmup": 1 / epochs,
        "milestones": tuple(epoch / epochs for epoch in milestones),
        "momentum": 0.9,
        "crop_and_flip": True,
        "keep_best": False,
        **more,
    }


def _rank1(posterior: Any, prior: Any, members: int) -> Settings:
    # The published loss sums the members' KLs, where ours averages them.
    layers = {"posterior": posterior(initial_scale=0.0316), "prior": prior(1.0, 0.1), "kl_weight": members}
    return _plan(
        *(250, 128, 0.1, (100, 200, 225)),
        l2=1e-4,
        kl_annealing=200 / 250,
        random_signs=True,
        factory_options={"layer_options": layers},
    )


def _plans(members: int) -> dict[str, Settings]:
    # The published features lack the factor sqrt(2 / 1024), and L2 stands in for the head's prior.
    head = {"length_scale": 20.0, "amplitude": math.sqrt(1024 / 2), "mean_field_factor": 20.0, "kl_weight": 0}
    sngp = _plan(
        *(250, 256, 0.08, (75, 150, 200)),
        l2=3e-4,
        model_options={"dropout": 0.1, "dropout_by_channel": True},
        factory_options={"spectral_bound": 6.0, "head_options": head},
    )
    variational = {"posterior": posteriors.Normal(initial_scale=1e-3), "prior": priors.Tied(scale=0.1)}
    # As a config, since an initializer takes its seed when it is made, and the run is not seeded yet.
    factors = {"class_name": "RandomNormal", "config": {"mean": 1.0, "stddev": 0.5}}
    return {
        "deterministic": _plan(200, 512, 0.1, (60, 120, 160), l2=2e-4),
        "mc-dropout": _plan(200, 512, 0.05, (60, 120, 160), l2=3e-4, factory_options={"dropout_rate": 0.1}),
        "batch-ensemble": _plan(
            *(250, 128, 0.1, (100, 200, 225)),
            l2=3e-4,
            fast_rate=0.5,
            factory_options={"layer_options": {"factor_initializer": factors}},
        ),
        "rank1": _rank1(posteriors.Normal, priors.Normal, members),
        "rank1-cauchy": _rank1(posteriors.Cauchy, priors.Cauchy, members),
        "mfvi": _plan(
            *(250, 512, 0.1, (75, 150, 200)),
            l2=4e-4,
            l2_roles=("bias", "normalization"),
            kl_annealing=200 / 250,
            factory_options={"layer_options": variational},
        ),
        "sngp": sngp,
        "mcd-gp": sngp,
    }


def published_settings(method: str, members: int) -> Settings:
    plans = _plans(members)
    return plans.get(method, plans["deterministic"])
