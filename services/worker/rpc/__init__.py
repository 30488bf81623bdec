"""The gRPC services that workers of both roles have."""
