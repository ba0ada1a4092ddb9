from infeed.planning.pieces import Codes as Codes  # MOVED
from infeed.planning.pieces import Constraints as Constraints  # MOVED
