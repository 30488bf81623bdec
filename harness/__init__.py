"""What tests and benchmarks share: clusters, a scripted engine and clients."""
