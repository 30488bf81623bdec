"""Flags from the settings' fields, and settings from the flags."""

import argparse
import contextlib
import dataclasses
import math
import os
import shlex
import types
import typing
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeVar

from baton.cli.config_file import ROLE_FLAGS, with_config_file
from baton.cli.supervisor import SUPERVISED
from baton.cli.vllm_flags import check_flags, warn_of_mistyped_variables
from baton.common.environment import flag_name
from baton.common.logs import configure_logging
from baton.common.settings import RouterSettings, WorkerSettings
from baton.common.sizes import format_size, parse_size

S = TypeVar("S")


def add_settings(parser: argparse.ArgumentParser, settings: type[Any], skip: Container[str] = ()) -> None:
    hints = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        flag = flag_name(field.name)
        if not field.metadata or field.name in skip or flag in parser._option_string_actions:
            continue
        hint, default, text = hints[field.name], field.default, field.metadata["help"]
        if default not in (None, ()):
            text += f" (default: {format_size(default) if field.metadata.get('size') else default})"  # type: ignore[arg-type]
        if typing.get_origin(hint) is tuple:
            parser.add_argument(flag, nargs="+", type=_list_item, default=default, help=text)
            continue
        kind = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
        convert = (
            not_blank if kind is str else number(parse_size if "size" in field.metadata else kind, **field.metadata)
        )
        parser.add_argument(flag, type=convert, default=default, choices=field.metadata.get("choices"), help=text)


def read_settings(settings: type[S], args: argparse.Namespace, **overrides: Any) -> S:
    names = {field.name for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in vars(args).items()}
    return settings(**{name: value for name, value in (given | overrides).items() if name in names})


def number(kind: Callable[[str], Any], minimum: float = 0, maximum: float = math.inf, **_: Any) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(
                str(error) if kind is parse_size else f"{text!r} is not a number"
            ) from None
        if not minimum <= value <= maximum or value == math.inf:
            limit = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"must be {limit}")
        return value

    return convert


def flags_of(*settings: type[Any]) -> list[str]:
    return [flag_name(field.name) for each in settings for field in dataclasses.fields(each)]


def start_logging(service: str, args: argparse.Namespace, *, sees_text: bool = False) -> None:
    configure_logging(service, args.log_format, args.log_level, sees_text=sees_text)
    if not os.environ.get(SUPERVISED):  # or its supervisor has warned already
        others = ["--context", "--generation", *ROLE_FLAGS, "--add-model", "--routers", "--url"]
        others += ["--data-dir", "--dry-run", "--max-awake-models", "--await-model"]
        warn_of_mistyped_variables([*flags_of(RouterSettings, WorkerSettings), *others])


def join_role_flags(arguments: Sequence[str]) -> list[str]:
    """argparse would take the value of `--context-args "--enforce-eager"` for a flag."""
    joined = list(arguments)
    for index in reversed(range(len(joined) - 1)):
        if joined[index].replace("_", "-") in ROLE_FLAGS:
            joined[index : index + 2] = ["=".join(joined[index : index + 2])]
    return joined


def worker_flags(text: str) -> list[str]:
    """Flags within one argument, quoted as for a shell."""
    try:
        flags = with_config_file(shlex.split(text))
        check_flags(flags, flags_of(WorkerSettings))
        return flags
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {str(error).lower()}") from None


@contextlib.contextmanager
def name_and_flags(text: str) -> Iterator[tuple[str, list[str]]]:
    """Splits "NAME [FLAGS]". A mistake that the block finds in the flags is reported with the text too."""
    try:
        name, *flags = shlex.split(text) or [""]
        if not name or name.startswith("-"):
            raise ValueError("it must begin with the model's name")
        yield name, flags
    except (ValueError, argparse.ArgumentError) as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def not_blank(text: str) -> str:
    """An unset shell variable must not become an empty key, which would leave the cluster open."""
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text.strip()


def _list_item(text: str) -> str:
    if "," in text:
        raise argparse.ArgumentTypeError("separate the values with spaces; a value cannot hold a comma")
    return not_blank(text)
