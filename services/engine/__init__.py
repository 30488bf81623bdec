"""What runs in a worker's child process, beside vLLM's engine."""
