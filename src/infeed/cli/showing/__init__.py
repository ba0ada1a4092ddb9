"""Examples as the model gets them, for people to read."""
