"""The one training loop: its batches, optimiser and best epoch, and the call of Keras's `fit`."""
