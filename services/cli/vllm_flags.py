"""Finds mistakes in flags and variables at once. vLLM's own parser takes many seconds to import."""

import difflib
import functools
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from importlib import resources

from baton.common.environment import variable_name
from baton.common.errors import StartError

logger = logging.getLogger(__name__)

_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)(?:[=.].*)?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O.*")


@functools.cache
def known_flags() -> dict[str, bool]:
    """Each flag of the pinned vLLM, and whether it is a switch. `make pins` writes the list."""
    lines = resources.files("baton.cli").joinpath("vllm_flags.txt").read_text().splitlines()
    return {line.split()[0]: line.endswith(" switch") for line in lines}


def check_flags(vllm_args: Sequence[str], own_flags: Collection[str]) -> None:
    for flag in _flags_in(vllm_args):
        if flag not in known_flags() and flag not in own_flags and not _OPTIMIZATION_LEVEL.fullmatch(flag):
            raise StartError(f"unknown flag {flag}{_suggestion(flag, [*own_flags, *known_flags()], 0.7)}")


def warn_of_mistyped_variables(all_flags: Collection[str]) -> None:
    """`all_flags` has the flags of every command, since services share an environment."""
    variables = {variable_name(flag) for flag in (*all_flags, *known_flags())}
    for name in os.environ.keys() - variables:
        if name.startswith("BATON_") and (suggestion := _suggestion(name, variables, 0.9)):
            logger.warning("%s is no setting%s", name, suggestion)


def _flags_in(arguments: Sequence[str]) -> Iterator[str]:
    return (found[1].replace("_", "-") for found in map(_FLAG.fullmatch, arguments) if found)


def _suggestion(name: str, known: Collection[str], likeness: float) -> str:
    close = difflib.get_close_matches(name, known, 1, likeness)
    return f"; did you mean {close[0]}?" if close else ""
