"""Every Redis key."""
