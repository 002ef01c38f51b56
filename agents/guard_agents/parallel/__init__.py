"""How the model is spread over the ranks. A new layout is a `Layout`, listed in `topology.py`."""
