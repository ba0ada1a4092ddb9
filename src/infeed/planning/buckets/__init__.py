"""`Buckets`: a few shapes fitted to the data."""
