"""The engine process: vLLM's engine core, and the code that Baton adds to it."""
