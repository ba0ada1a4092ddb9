from infeed.readers.objects import by_position as by_position  # MOVED
