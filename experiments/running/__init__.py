"""`bayesian-layers run`. `run.py` gives the order of the steps."""
