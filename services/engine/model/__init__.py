"""The model worker, the weights that it loads, and its adapters."""
