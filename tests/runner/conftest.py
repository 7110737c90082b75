import keras
import numpy as np
import pytest

from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import load_problem
from bayesian_layers.experiments.training.resumable import ResumableJob
from bayesian_layers.recipes.training.plan import default_plan
from tests.runner.processes import Command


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
    def make(method, out="out", *, plan=None, strategy=None, **flags):
        settings = Settings(**{"data": [images], "out": str(tmp_path / out), "batch_size": 16, **flags})
        problem = load_problem(settings.data, **settings.reading)
        return ResumableJob(
            method=method,
            problem=problem,
            settings=settings,
            plan=plan or default_plan(settings, problem.train.rows),
            seed=0,
            **({"strategy": strategy} if strategy else {}),
        )

    return make


@pytest.fixture(scope="session")
def saved_weights():
    return lambda folder: keras.models.load_model(folder / "model.keras").get_weights()


@pytest.fixture
def start(tmp_path_factory):
    """Starts the command in another process, which is killed if the test leaves it running."""
    commands = []

    def start(arguments, **options):
        commands.append(Command(arguments, tmp_path_factory.mktemp("log") / "output.txt", **options))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
