from infeed.readers.reporting import sift as sift  # MOVED
