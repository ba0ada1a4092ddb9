from infeed.text.records import TextOptions as TextOptions  # MOVED
