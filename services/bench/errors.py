class BenchError(Exception):
    """The benchmark cannot go on. The message names the cause."""
