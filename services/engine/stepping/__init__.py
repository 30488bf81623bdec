"""What each step carries, and what steps cost."""
