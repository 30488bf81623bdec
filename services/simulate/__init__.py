"""Replays requests through the real placement and prefill order, on virtual time."""
