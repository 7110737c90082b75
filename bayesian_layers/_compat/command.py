"""Tells the package that it is being imported on the way to the command.

Importing the package must register every class, or saved models would not load, and so it imports
TensorFlow. The command wants to answer `--help` at once, and to quieten TensorFlow before that import. But
Python runs the package's `__init__` before any line of the command, so nothing can be passed to it.
"""

import os
import sys


def started_as_command() -> bool:
    script = os.path.splitext(os.path.basename(sys.argv[0]))[0] if sys.argv else ""
    return script == "bayesian-layers" or (script == "-m" and "bayesian_layers" in sys.orig_argv)
