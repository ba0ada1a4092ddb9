"""`load`, `prepare`, views and streams: data in, a Source out."""
