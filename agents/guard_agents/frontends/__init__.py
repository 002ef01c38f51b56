"""The ways in. Each turns one kind of training loop into calls of a `Session`."""
