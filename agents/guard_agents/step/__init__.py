"""Running one step under the guard's checks."""
