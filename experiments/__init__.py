"""The `bayesian-layers` command: data, method recipes, one runner, scores and a report."""
