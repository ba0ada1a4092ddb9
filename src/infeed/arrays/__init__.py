"""Ragged values, the one padding routine, and random bits."""
