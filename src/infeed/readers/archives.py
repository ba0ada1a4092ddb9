from infeed.readers.tars import Address as Address  # MOVED
from infeed.readers.tars import Archive as Archive  # MOVED
from infeed.readers.tars import stamp_of as stamp_of  # MOVED
