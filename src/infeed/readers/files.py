from infeed.readers.formats import Tars as Tars  # MOVED
