from infeed.store.table import LabelsDiffer as Disagreement  # MOVED

__all__ = ["Disagreement"]  # MOVED
