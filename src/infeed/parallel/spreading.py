from infeed.parallel.ordered import checked_map as spread  # MOVED
from infeed.parallel.ordered import cores as cores  # MOVED

__all__ = ["cores", "spread"]  # MOVED
