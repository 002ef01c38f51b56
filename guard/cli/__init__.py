"""The `guard` command. Importing it loads neither torch nor Ray."""
