"""Reads the columns of a table as numbers, dates or categories, from a file or a frame alike."""
