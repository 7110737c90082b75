"""Runs the command in another process, forked from one that has imported TensorFlow but not used it."""

import multiprocessing
import os
import signal
import sys

import numpy as np

from bayesian_layers.experiments.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["bayesian_layers.experiments.running.method", __name__])


class Command:
    """A running command. `prepare` is called first in its process, and its output goes to the file `log`."""

    def __init__(self, arguments, log, *, environment=None, prepare=None):
        self._log = log
        log.touch()
        environment = dict(os.environ) if environment is None else environment
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log, environment, prepare))
        self._process.start()

    def wait(self):
        """The exit status, or None after ten minutes, and the output."""
        self._process.join(600)
        return self._process.exitcode, self._log.read_text()

    def kill(self):
        self._process.kill()
        self._process.join()


def _run(arguments, log, environment, prepare):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.exit(main(arguments))


def die_during_the_third_save():
    """Makes this process kill itself with its third checkpoint half written."""
    save, paths = np.savez, []

    def dying_save(path, **arrays):
        save(path, **arrays)
        paths.append(path)
        if len(paths) == 3:
            os.truncate(path, 1000)
            os.kill(os.getpid(), signal.SIGKILL)

    np.savez = dying_save
