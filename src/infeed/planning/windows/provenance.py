from infeed.planning.lanes import ExampleOrigins as ExampleOrigins  # MOVED
from infeed.planning.lanes import deal_lanes as deal_lanes  # MOVED
