from infeed.collate.targets import ATTENTION as ATTENTION  # MOVED
