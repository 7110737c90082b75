"""The steps of `convert`, which turns a trained Keras model into its version under a method."""
