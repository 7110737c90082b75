"""One `LayerFactory` for each method that is made of layers."""
