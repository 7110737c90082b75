"""Training one model: its plan, batches and optimiser, and the call of `fit`."""
