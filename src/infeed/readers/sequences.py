from infeed.readers.objects import check_sequence as check_sequence  # MOVED
from infeed.readers.objects import read_many as read_many  # MOVED
from infeed.readers.objects import text_records as text_blocks  # MOVED

__all__ = ["check_sequence", "read_many", "text_blocks"]  # MOVED
