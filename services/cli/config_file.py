"""`--config FILE`: flags in YAML, as `vllm serve` takes them."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from baton.cli.vllm_flags import known_flags
from baton.common.environment import switch_flags
from baton.common.errors import StartError, one_line

_MAX_BYTES = 1 << 20


def with_config_file(arguments: Sequence[str], *, from_environment: bool = False) -> list[str]:
    """The file's flags come first, so that the others win."""
    paths, others, rest = [], [], iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag == "--config":
            paths.append(value if equals else next(rest, ""))
        else:
            others.append(argument)
    if len(paths) > 1 or paths == [""]:
        raise StartError("--config takes one file")
    path = paths[0] if paths else os.environ.get("BATON_CONFIG", "").strip() if from_environment else ""
    return [*_read(Path(path).expanduser()), *others] if path else others


def _read(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise StartError(f"{path} is too large for a file of flags")
        # As nodes, since a key such as 0123 or "no" must stay the text that it is.
        document = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartError(f"{path}{line}: not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise StartError(f"{path} is not YAML: {one_line(error)}") from None
    if document is None:
        return
    if not isinstance(document, yaml.MappingNode):
        raise StartError(f"{path} must have lines such as `max-model-len: 8192`")
    seen = {"--config"}
    for key, value in document.value:
        name, dot, part = str(key.value).strip().lstrip("-").partition(".")
        flag, place = f"--{name.replace('_', '-')}{dot}{part}", f"{path}, line {key.start_mark.line + 1}"
        if flag in seen:
            raise StartError(f"{place}: {flag[2:]} is given a second time")
        seen.add(flag)
        yield from _flags(flag, value, place)


def _flags(flag: str, value: yaml.Node, place: str) -> list[str]:
    if value.tag.endswith(":null"):
        raise StartError(f"{place}: {flag[2:]} has no value")
    if isinstance(value, yaml.SequenceNode):
        return [flag, *map(_text, value.value)] if value.value else []
    if known_flags().get(flag):
        negation = [f"--no-{flag[2:]}"] if f"--no-{flag[2:]}" in known_flags() else []
        return switch_flags([flag, *negation], _text(value), f"{place}: {flag[2:]}")
    return [f"{flag}={_text(value)}"]


def _text(node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else json.dumps(yaml.safe_load(yaml.serialize(node)))
