"""A worker's KV as other processes see it: handles, peers and cache events."""
