from infeed.parallel.threads import Background as Background  # MOVED
