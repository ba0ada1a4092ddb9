from infeed.feed.ranks import running_job as running_job  # MOVED
