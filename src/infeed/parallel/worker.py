from infeed.parallel.processes import portable as portable  # MOVED
