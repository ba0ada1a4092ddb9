from infeed.store.blocks import BlockReader as Shelf  # MOVED

__all__ = ["Shelf"]  # MOVED
