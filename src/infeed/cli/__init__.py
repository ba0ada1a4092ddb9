"""The command line."""

from infeed.cli.app import main

__all__ = ["main"]
