from infeed.store.arrow_types import MAX_FIELDS as MAX_FIELDS  # MOVED
from infeed.store.arrow_types import TOO_WIDE as TOO_WIDE  # MOVED
from infeed.store.arrow_types import Unfit as Unfit  # MOVED
from infeed.store.arrow_types import merge_schemas as merge_schemas  # MOVED
from infeed.store.arrow_types import widen as conform  # MOVED
from infeed.store.arrow_types import with_used as with_used  # MOVED

__all__ = ["MAX_FIELDS", "TOO_WIDE", "Unfit", "conform", "merge_schemas", "with_used"]  # MOVED
