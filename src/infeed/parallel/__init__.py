"""Threads and processes, and the one ordered map over either."""
