"""One reader per checkpoint format. Each gives a `Source`: a tree whose tensors are read on demand."""
