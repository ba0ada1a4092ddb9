from infeed.readers.records import BYTES_AT_ONCE as BLOCK_BYTES  # MOVED
from infeed.readers.records import MAX_RECORD as MAX_RECORD  # MOVED
from infeed.readers.records import ROWS_AT_ONCE as BLOCK_ROWS  # MOVED
from infeed.readers.records import TOO_DEEP as TOO_DEEP  # MOVED
from infeed.readers.records import TOO_LONG as TOO_LONG  # MOVED
from infeed.readers.records import Records as RecordBlock  # MOVED
from infeed.readers.records import Values as Values  # MOVED
from infeed.readers.records import shifted as shifted  # MOVED
from infeed.readers.records import table_records as arrow_blocks  # MOVED

__all__ = ["BLOCK_BYTES", "BLOCK_ROWS", "RecordBlock", "arrow_blocks"]  # MOVED
__all__ += ["MAX_RECORD", "TOO_DEEP", "TOO_LONG", "Values", "shifted"]  # MOVED
