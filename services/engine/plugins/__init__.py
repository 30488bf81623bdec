"""Baton's subclasses of vLLM's classes."""
