"""Starts the chosen subcommand, and reports an error as one line.

Each subcommand is imported only when it runs, so that `--help` does not wait for TensorFlow.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from bayesian_layers._files import lack_of_space
from bayesian_layers.experiments.cli.flags import make_parser
from bayesian_layers.experiments.cli.mirror import local_folder
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.devices.startup import import_tensorflow_quietly, silence_tensorflow
from bayesian_layers.training.methods import METHODS

_DEMO_METHODS = ("deterministic", "distance-scaling", "rank1", "sngp")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. `BAYESIAN_LAYERS_DEBUG=1` shows an error's traceback."""
    flags = vars(make_parser().parse_args(argv))
    command = flags.pop("command")
    silence_tensorflow()
    try:
        with warnings.catch_warnings():
            # The command's plain networks train with dropout, and are meant to predict without it.
            warnings.filterwarnings("ignore", "Keras turns the noise")
            return _COMMANDS[command](**flags) or 0
    except KeyboardInterrupt:
        resumes = " The same command resumes the run." * (command in ("run", "reproduce"))
        print(f"\nInterrupted.{resumes}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        _drop_output()
        return 141
    except Exception as error:
        message = _one_line(error, command)
        if message is None or os.environ.get("BAYESIAN_LAYERS_DEBUG"):
            raise
        print("error:", " ".join(message.split()), file=sys.stderr)
        return 1


def _drop_output() -> None:
    """Else Python would try again, as it exits, to write what it could not."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _one_line(error: Exception, command: str) -> str | None:
    """What to tell the user, or None for an error that is a bug and needs its traceback."""
    if number := lack_of_space(error):
        path = getattr(error, "filename", None)
        if command == "predict" and not path:
            path = "standard output"
            _drop_output()
        cause = f"Cannot write {path}: {os.strerror(number)}" if path else f"Cannot write: {error}"
        return f"{cause}. Free some space, and repeat the command."
    return str(error) if isinstance(error, RunError | ValueError | ImportError | OSError) else None


def _run(out: str | None = None, **flags: Any) -> None:
    from bayesian_layers.experiments.running.run import run

    def is_of_a_run(name: str) -> bool:
        return name.endswith((".json", ".html")) or name.partition(".")[0] in (*METHODS.names(), "versions")

    if "data" not in flags:
        flags.setdefault("method", _DEMO_METHODS)
    with local_folder(out, is_of_a_run) as out:
        run(Settings(out=out, **flags), demo="data" not in flags)


def _predict(folder: str, **flags: Any) -> None:
    import_tensorflow_quietly()
    from bayesian_layers.experiments.cli.prediction import predict

    with local_folder(folder, lambda name: name.endswith((".json", ".keras")), writes=False) as local:
        predict(local, **flags)


def _monitor(folder: str, **flags: Any) -> int:
    import_tensorflow_quietly()
    from bayesian_layers.experiments.cli.monitoring import monitor

    with local_folder(folder, lambda name: name.endswith((".json", ".keras", ".npz", ".html"))) as local:
        return monitor(local, title="/".join(_last_names(folder)), **flags)


def _last_names(folder: str) -> list[str]:
    """Of a run and its method. A page holds no more of a path."""
    return os.path.abspath(folder).split(os.sep)[-2:]


def _reproduce(out: str | None = None, **flags: Any) -> None:
    from bayesian_layers.experiments.reproduce.reproduction import reproduce

    with local_folder(out, lambda name: True) as out:
        reproduce(out=out, **flags)


def _check_device(strategy: str = "default", **flags: Any) -> int:
    import_tensorflow_quietly()
    from bayesian_layers.experiments.devices import check

    return check.main(strategy, **flags)


_COMMANDS: dict[str, Any] = {
    "run": _run,
    "predict": _predict,
    "monitor": _monitor,
    "reproduce": _reproduce,
    "check-device": _check_device,
}
