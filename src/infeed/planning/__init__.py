"""Sizes in, steps out. Knows nothing of data or frameworks."""
