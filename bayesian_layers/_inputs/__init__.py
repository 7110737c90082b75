"""Turns anything that a user passes into checked batches."""
