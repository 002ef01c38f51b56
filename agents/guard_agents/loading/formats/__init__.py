"""One reader per checkpoint format. Each gives an `OpenCheckpoint`."""
