"""`guard demo`: a small GPT is trained through several faults, with the guard and without."""
