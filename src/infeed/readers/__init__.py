"""Files, tables and Python objects in, blocks of records out."""
