"""Guards Lightning's `Trainer`, under either of the package's names."""
