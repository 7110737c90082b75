import dataclasses

import numpy as np
import pytest

from bayesian_layers.data import read_files
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running.workspace import MethodFolder
from bayesian_layers.training.trainer import plan_job


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """An .npz of 100 noisy 8x8 images, whose class is the row that is lit."""
    generator = np.random.default_rng(0)
    label = np.arange(100) % 3
    image = generator.integers(0, 100, (100, 8, 8, 1), dtype=np.uint8)
    image[np.arange(100), 3 * label] += 150
    path = tmp_path_factory.mktemp("data") / "images.npz"
    np.savez(path, image=image, label=label)
    return str(path)


@pytest.fixture
def make_job(images, tmp_path):
    """The job that the command would give a method. `plan` has changes to its plan."""

    def make(method, out="out", *, plan=None, strategy=None, **flags):
        settings = Settings(
            **{"data": [images], "method": [method], "out": str(tmp_path / out), "batch_size": 16, **flags}
        )
        dataset = read_files(settings.data, **settings.reading)
        job, _ = plan_job(method, dataset, settings, MethodFolder(settings, method, strategy))
        return dataclasses.replace(job, plan=dataclasses.replace(job.plan, **plan or {}))

    return make
