"""Pretrained KerasHub encoders as frozen layers, and the heads that are trained on their features."""
