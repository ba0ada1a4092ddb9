"""`Pack`: one shape, with several examples in a row."""
