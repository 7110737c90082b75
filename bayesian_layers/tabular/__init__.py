"""Keras layers that turn a table's columns into features. They are saved and exported inside a model."""
