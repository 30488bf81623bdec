"""A job, its choices and their states."""
