"""The front end for scripts that never import `guard`. `hooks.install` is the way in."""
