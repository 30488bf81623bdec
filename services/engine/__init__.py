"""Every import of vllm, torch and nixl. Only `interface` and `process` load without them."""
