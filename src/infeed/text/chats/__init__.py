"""Chats in, text with the place of each turn out. Worker processes import this, so it imports nothing heavy."""
