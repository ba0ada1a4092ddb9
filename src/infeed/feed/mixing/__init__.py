"""The windows of a mixture. A stream, and a source that is shuffled by blocks, are each a mixture of one."""
