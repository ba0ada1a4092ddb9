from infeed.sources.sizes import evaluate as evaluate  # MOVED
