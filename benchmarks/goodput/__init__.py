"""Runs Baton and its peers in turn on the same cores, and compares the load that each holds."""
