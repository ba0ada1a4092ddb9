"""The Loader: ranks, state, background work and devices."""
