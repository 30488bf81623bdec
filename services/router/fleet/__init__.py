"""Which workers there are, and the connection to each."""
