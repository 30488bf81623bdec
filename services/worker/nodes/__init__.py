"""A worker whose tensor-parallel or pipeline-parallel ranks lie on several nodes."""
