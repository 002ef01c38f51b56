"""Durable checkpoints: their format, and the store that writes, proves and retires them."""
