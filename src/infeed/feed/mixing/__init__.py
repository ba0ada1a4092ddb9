"""The windows of a mixture, and of a source that is shuffled by blocks, which is a mixture of one."""
