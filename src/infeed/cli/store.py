from infeed.cli.folders import clear_cache as clear_cache  # MOVED
from infeed.cli.folders import print_cache as print_cache  # MOVED
