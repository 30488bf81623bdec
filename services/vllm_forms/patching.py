"""Changes vLLM where it has no public hook. Each change is checked as it is made, so another vLLM stops the start.

An engine's patches are all in `engine/platform/patches.py`, and the API layer's in `frontend/patches.py`.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn, TypeVar

from baton.common.errors import StartError

F = TypeVar("F", bound=Callable[..., Any])


def patch(owner: Any, name: str, replacement: Any, *, used_by: Callable[..., Any]) -> None:
    """Replaces an attribute of a module, a class or an object.

    `used_by` is the vLLM function that must use the attribute. If it no longer did, the patch would have no effect.
    """
    _require_same_parameters(owner, name, replacement)
    if name not in _names_in(inspect.unwrap(used_by).__code__):
        refuse_this_vllm(f"does not use {name} in {used_by.__qualname__}")
    setattr(owner, name, replacement)


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any, *, used_by: Callable[..., Any]) -> Iterator[None]:
    """A `patch` that is undone at the end of the block."""
    original = getattr(owner, name, None)
    patch(owner, name, replacement, used_by=used_by)
    try:
        yield
    finally:
        setattr(owner, name, original)


def override(parent: type) -> Callable[[F], F]:
    """Marks a method that takes the place of one of `parent`, which must exist and take the same parameters."""

    def check(method: F) -> F:
        _require_same_parameters(parent, method.__name__, method)
        vars(method)["overrides"] = parent
        return method

    return check


def refuse_this_vllm(difference: str) -> NoReturn:
    raise StartError(f"this vLLM {difference}; install the version that Baton pins")


def _require_same_parameters(owner: Any, name: str, replacement: Any) -> None:
    """A replacement that ends in `*args` or `**kwargs` need only name the first ones."""
    target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if not hasattr(owner, name):
        refuse_this_vllm(f"has no {target}")
    original = getattr(owner, name)
    if not all(inspect.isfunction(each) or inspect.ismethod(each) for each in (original, replacement)):
        return
    theirs, ours = list(inspect.signature(original).parameters), inspect.signature(replacement).parameters.values()
    named = [each.name for each in ours if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if named != (theirs if len(named) == len(ours) else theirs[: len(named)]):
        refuse_this_vllm(f"gives {target} the parameters ({', '.join(theirs)}), not ({', '.join(named)})")


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that a function uses, in its inner functions too."""
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
