"""Threads and processes, and the one ordered map over them or a Ray cluster."""
