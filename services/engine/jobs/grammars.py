"""Compiles each grammar with the back end that has checked it."""

from typing import Any

from vllm.v1.structured_output import StructuredOutputManager


def use_every_backend(manager: StructuredOutputManager) -> None:
    """vLLM keeps the back end of the first grammar for all, though `auto` picks one for each. Their masks are alike."""
    compilers: dict[str, StructuredOutputManager] = {}

    def grammar_init(request: Any) -> None:
        if request.structured_output_request is None:
            return
        backend = request.sampling_params.structured_outputs._backend
        if backend not in compilers:
            compilers[backend] = StructuredOutputManager(manager.vllm_config)
        compilers[backend].grammar_init(request)
        manager.backend = manager.backend or compilers[backend].backend  # only to allocate masks

    manager.grammar_init = grammar_init
