"""What the user handed to the guard, and the ways to put it back as it was."""
