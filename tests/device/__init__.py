"""The same-answers suite, which `make check-gpu` and the tests of vLLM's GPU paths both run."""
