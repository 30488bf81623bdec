"""Types and plumbing that every layer may use."""
