"""A client's request, its sequences, and their way through the fleet."""
