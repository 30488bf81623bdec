"""HTTP and gRPC: keys, limits, errors and the admin routes."""
