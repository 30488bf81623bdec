"""The HTTP and gRPC fronts, the request flow and placement."""
