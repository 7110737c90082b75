"""Starting TensorFlow, distribution strategies, and `bayesian-layers check-device`."""
