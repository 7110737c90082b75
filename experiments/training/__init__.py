"""Training one model: its plan, batches, optimiser and checkpoints, and the call of `fit`."""
