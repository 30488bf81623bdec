"""`make check-vllm VERSION=...`: what another vLLM would break, read from its Python files without running them."""
