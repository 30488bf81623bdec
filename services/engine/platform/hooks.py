"""Marks the methods through which vLLM calls Baton. One that vLLM no longer calls would fail silently."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from baton.vllm_forms.patching import refuse_this_vllm

F = TypeVar("F", bound=Callable[..., Any])


def hook(method: F) -> F:
    """Marks an override that vLLM calls while an engine starts and calibrates. Baton itself must not call it."""

    @functools.wraps(method)
    def noting_the_call(*args: Any, **kwargs: Any) -> Any:
        noting_the_call.was_called = True  # type: ignore[attr-defined]
        return method(*args, **kwargs)

    noting_the_call.was_called = False  # type: ignore[attr-defined]
    return cast(F, noting_the_call)


def hooks_by_call(*plugins: object) -> dict[str, bool]:
    """Whether each hook of these objects has been called in this process."""
    methods = (method for plugin in plugins for owner in type(plugin).__mro__ for method in vars(owner).values())
    return {method.__qualname__: method.was_called for method in methods if hasattr(method, "was_called")}


def require_hooks(processes: Iterable[dict[str, bool]], not_needed: Iterable[str] = ()) -> None:
    hooks = [pair for process in processes for pair in process.items()]
    uncalled = {name for name, _ in hooks} - {name for name, called in hooks if called} - set(not_needed)
    if uncalled:
        refuse_this_vllm(f"does not call {', '.join(sorted(uncalled))}")
