"""vLLM's API layer, run in the router over an engine client that has no engine."""
