from infeed.arrays.padding import Ragged as Ragged  # MOVED
