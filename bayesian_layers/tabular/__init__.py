"""From a table's raw columns to a network's inputs, for the estimators and the command alike.

Nothing is imported here, so that loading a model's layers does not load pandas or Arrow.
"""
