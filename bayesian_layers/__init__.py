"""Keras layers and models that know what they do not know."""
