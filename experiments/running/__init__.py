"""`bayesian-layers run`. `sequence.py` gives the order of the steps."""
