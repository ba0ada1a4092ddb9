"""Attention at the cost of the examples and not of the row: in packed rows, and in a flat row of distinct tokens."""
