"""The user's models, optimizers and other watched objects, and their state as one tree."""
