"""The context service: Prefill, and the leases on its KV handles."""
