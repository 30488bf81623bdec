"""Flags from BATON_* variables."""

import argparse
import os
from collections.abc import Container

from baton.common.errors import StartError

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(flag: str) -> str:
    return "BATON_" + flag.removeprefix("--").replace("-", "_").upper()


def switch_flags(flags: list[str], value: str, name: str) -> list[str]:
    """`flags` are a switch and, if it has one, its negation."""
    if value.lower() not in _BOOLEANS:
        raise StartError(f"{name} must be true or false, not {value!r}")
    return flags[:1] if _BOOLEANS[value.lower()] else flags[1:2]


def whole_number(flag: str, text: str, least: int, most: int | None = None) -> int:
    if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
        limit = "" if most is None else f" to {most}"
        raise StartError(f"{flag} must be a whole number from {least}{limit}, not {text!r}")
    return int(text)


def flags_from_environment(parser: argparse.ArgumentParser, skip: Container[str] = ()) -> list[str]:
    """Arguments to put before the real ones, which then win. Commas separate a list."""
    arguments: list[str] = []
    for action in parser._actions:
        flags = [flag for flag in action.option_strings if flag.startswith("--")]
        # Stripped, as secrets that come from files often end in a newline.
        value = os.environ.get(variable_name(flags[0]), "").strip() if flags else ""
        if not value or flags[0] in skip:
            continue
        if action.nargs == 0:
            arguments += switch_flags(flags, value, variable_name(flags[0]))
        elif action.nargs in ("+", "*") and not value.startswith(("{", "[")):
            arguments += [flags[0], *(item.strip() for item in value.split(",") if item.strip())]
        else:
            arguments.append(f"{flags[0]}={value}")
    return arguments
