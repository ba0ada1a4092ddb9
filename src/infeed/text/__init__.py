"""Records in, token ids and targets out."""
