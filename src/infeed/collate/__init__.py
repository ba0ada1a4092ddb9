"""Planned shards and their examples in, NumPy arrays out."""
