from infeed.store.arrow_types import as_json as as_json  # MOVED
from infeed.store.arrow_types import decoded as decoded  # MOVED
from infeed.store.arrow_types import is_json as is_json  # MOVED
from infeed.store.arrow_types import is_sparse as is_sparse  # MOVED
from infeed.store.arrow_types import numbers_among as numbers_among  # MOVED
