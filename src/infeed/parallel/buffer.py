from infeed.parallel.threads import Buffer as Buffer  # MOVED
from infeed.parallel.threads import Closed as Closed  # MOVED
