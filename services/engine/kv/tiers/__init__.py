"""KV in RAM and on disk."""
