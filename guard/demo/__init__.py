"""`guard demo`: a small GPT meets four faults, with the guard and without."""
