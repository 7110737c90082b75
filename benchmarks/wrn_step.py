"""One training step of WRN-28-10 under each method's published settings, and the process's peak memory.

Usage: python benchmarks/wrn_step.py [METHOD ...]
"""

import sys

import keras
import numpy as np
from _memory import peak_bytes

import bayesian_layers as bl
from bayesian_layers.models import wide_resnet
from bayesian_layers.training.cifar import published_settings
from bayesian_layers.training.loop.optimizers import l2_penalties, make_optimizer
from bayesian_layers.training.plan import Plan

METHODS = ("deterministic", "mc-dropout", "batch-ensemble", "rank1", "rank1-cauchy", "sngp", "mcd-gp", "mfvi")
BATCH_SIZE, TRAINING_ROWS = 8, 50_000


def step(method: str) -> tuple[float, float]:
    """The step's loss, and the share of the trainable tensors that got a gradient."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    plan = Plan(**published_settings(method, members=4), steps_per_epoch=TRAINING_ROWS // BATCH_SIZE)
    network = wide_resnet((32, 32, 3), 10, method=method, **plan.model_options, **plan.factory_options)
    model = bl.BayesianModel(network, "categorical")
    bl.set_num_examples(model, TRAINING_ROWS)
    model.compile(make_optimizer(model, plan), penalties=l2_penalties(model, plan))
    x = np.random.normal(size=(BATCH_SIZE, 32, 32, 3)).astype("float32")
    loss = model.train_on_batch(x, np.arange(BATCH_SIZE), return_dict=True)["loss"]
    return loss, np.mean([momentum.numpy().any() for momentum in model.optimizer.momentums])


if __name__ == "__main__":
    for name in sys.argv[1:] or METHODS:
        loss, reached = step(name)
        peak = peak_bytes() / 2**30
        print(
            f"{name:15} loss {loss:8.3f}  tensors reached {reached:4.0%}  peak so far {peak:.1f} GiB",
            flush=True,
        )
