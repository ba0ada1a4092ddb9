from infeed.readers.find import open_input as open_input  # MOVED
