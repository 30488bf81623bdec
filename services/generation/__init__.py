"""The generation service: Generate."""
