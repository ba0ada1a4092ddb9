"""Tables and their columns, the prepared format, and the cache."""
