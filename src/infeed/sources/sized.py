from infeed.sources.sizes import are_computed as are_computed  # MOVED
from infeed.sources.sizes import each_of as each_of  # MOVED
