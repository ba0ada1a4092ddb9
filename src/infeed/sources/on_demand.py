from typing import Any

from infeed.sources.measuring import measure_fields
from infeed.sources.schema import Schema


def measure(read: Any, count: int, dimensions: Any) -> Any:  # TEMP
    sizes, schema = measure_fields(read, count, Schema(dimensions))
    return sizes, schema.dimensions
