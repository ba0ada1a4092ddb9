"""Running each distinct token of a padded batch once, inside a model, so that its callers need not change.

Embeddings, positions and masks are made as usual, in the caller's *cells*. They are cheap, and so whatever a model does
with them stays right. Only the layers and the head are given the *flat row*, which has each distinct token once.
"""
