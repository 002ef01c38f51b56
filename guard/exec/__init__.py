"""`guard exec`: guards the training processes of any command, with no edits and no Ray."""
