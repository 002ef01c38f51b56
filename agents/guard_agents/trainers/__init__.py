"""Puts the loops of other libraries under guard: Hugging Face, Lightning and Accelerate."""
