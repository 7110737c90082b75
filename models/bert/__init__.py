"""BERT in core TensorFlow operations: the network, its layers, its tokenizer and its checkpoints."""
