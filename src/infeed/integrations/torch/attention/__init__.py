"""Attention inside each example of a packed row, at the cost of the examples and not of the row."""
