"""What the command adds to `recipes/`: checkpoints, published plans and pretrained text models."""
