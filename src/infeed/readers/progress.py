from infeed.readers.reporting import ProgressLine as Progress  # MOVED

__all__ = ["Progress"]  # MOVED
