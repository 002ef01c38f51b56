"""`guard repro`: the front end that runs one failed step of a script again, and then ends the process."""
