from infeed.cli.show import show as show  # MOVED
