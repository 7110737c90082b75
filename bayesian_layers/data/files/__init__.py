"""A `Source` for each kind of file, folder or named data set. `opening.py` chooses among them."""
