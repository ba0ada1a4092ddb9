from infeed.collate.base import CollateFunction as CollateFunction  # MOVED
from infeed.collate.base import check_function_can as check_function_can  # MOVED

needs_sizes = __import__("operator").attrgetter("needs_sizes")  # MOVED
