"""The one training loop: its batches and optimiser, and the call of Keras's `fit`."""
