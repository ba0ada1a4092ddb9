"""`Tree`: steps whose examples have prefixes in common, in shards that count each prefix once."""
