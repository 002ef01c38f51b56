"""All that knows a library, in a module or a folder of that library's name. `libraries.py` finds them."""
