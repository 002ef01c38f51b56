"""All that ranks say to each other."""
