"""Guards `transformers.Trainer`."""
