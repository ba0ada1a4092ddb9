from infeed.sources.sizes import are_computed as are_computed  # MOVED
from infeed.sources.sizes import computed as computed  # MOVED
from infeed.sources.sizes import each_of as each_of  # MOVED
from infeed.sources.sizes import no_size as _no_size  # TEMP


def no_size(place: str, name: str, value: object) -> ValueError:  # TEMP
    return _no_size(lambda _: place, 0, name, value)
