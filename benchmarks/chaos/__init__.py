"""Faults under load, on loopback: `python -m benchmarks.chaos.scripted` and `python -m benchmarks.chaos.real`."""
