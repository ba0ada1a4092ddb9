"""Reading files, tables and Python objects as records. Start at `find.open_input`, or at `formats.FORMATS`."""
