"""Turns a network and a seed into draws."""
