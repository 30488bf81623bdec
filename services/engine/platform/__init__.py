"""What CPUs need, and every patch of vLLM."""
