import keras
import pytest

from tests.experiments.processes import Command
from tests.linear_models import linear_model  # noqa: F401
from tests.training.conftest import images, make_job  # noqa: F401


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
