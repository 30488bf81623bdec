"""The KV cache: its identity, its pins and its fetches."""
