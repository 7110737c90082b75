"""The ready-made networks. Each asks a `LayerFactory` for its layers, and so works with any method."""
