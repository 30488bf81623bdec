"""A worker's KV as other processes see it: pins, fetches and cache events."""
