"""Arranging given examples into the fewest shards: for `per_step`, `group_by` and `unique_by`."""
