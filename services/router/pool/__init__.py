"""One model: its API layer, queue and adapters."""
