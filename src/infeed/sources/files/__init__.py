"""Finding files and reading them, a block at a time."""
