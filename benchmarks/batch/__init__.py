"""What a batch costs interactive requests, and how fast it runs, on Baton and on vLLM."""
