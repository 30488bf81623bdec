"""The HTTP front. The gRPC front calls it too, so both have the same keys, limits and flow."""
