from infeed.readers.reporting import SKIP_HINT as SKIP_HINT  # MOVED
from infeed.readers.reporting import Findings as Findings  # MOVED
from infeed.readers.reporting import Skipped as Skipped  # MOVED
from infeed.readers.reporting import no_examples as no_examples  # MOVED
from infeed.readers.reporting import printable as printable  # MOVED
