"""The model worker, its adapters and pooling."""
