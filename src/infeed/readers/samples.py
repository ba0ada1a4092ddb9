from infeed.readers.tars import read_samples as read_samples  # MOVED
