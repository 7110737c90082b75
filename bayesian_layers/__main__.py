"""`python -m bayesian_layers` is the `bayesian-layers` command."""

import sys

from bayesian_layers.experiments.cli import main

sys.exit(main())
