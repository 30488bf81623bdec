"""`--config FILE`: flags in YAML, as `vllm serve` takes them."""

import json
import os
import re
import shlex
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from baton.cli.vllm_flags import known_flags
from baton.common import yaml_file
from baton.common.environment import flag_name, switch_flags
from baton.common.errors import StartError
from baton.common.settings import RouterSettings, WorkerSettings
from baton.common.yaml_file import YamlMistake

ROLE_FLAGS = ("--context-args", "--generation-args")

_SETTINGS = {
    flag_name(name): kind
    for settings in (RouterSettings, WorkerSettings)
    for name, kind in typing.get_type_hints(settings).items()
}
_TEXT_SETTINGS = {flag for flag, kind in _SETTINGS.items() if str in (kind, *typing.get_args(kind))}
# If a template left one of these blank, the cluster would run without that protection.
_GUARDS = ("--api-key", "--admin-key", "--keys", "--worker-token", "--cluster-tls", "--ssl-certfile", "--ssl-cert-reqs")
_JSON_LISTS = ("--allowed-origins", "--allowed-methods", "--allowed-headers")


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
    document = yaml_file.compose(yaml_file.read_bytes(path, str(path)), str(path))
    if document is None:
        return
    if not isinstance(document, yaml.MappingNode):
        raise StartError(f"{path} must have lines such as `max-model-len: 8192`")
    try:
        for key, value in yaml_file.fields(document).values():
            name, dot, part = str(key.value).strip().lstrip("-").partition(".")
            flag = f"--{name.replace('_', '-')}{dot}{part}"
            if flag == "--config":
                raise YamlMistake(key, "a file of flags cannot name another")
            if not flag.startswith("--x-"):  # a place for anchors, as in Compose's files
                yield from _flags(flag, value, f"{path}, line {key.start_mark.line + 1}")
    except YamlMistake as error:
        raise StartError(f"{path}, {error}") from None


def _flags(flag: str, value: yaml.Node, place: str) -> list[str]:
    if yaml_file.is_blank(value) and flag in _GUARDS:
        raise StartError(f"{place}: {flag[2:]} has no value; write null to go without")
    if yaml_file.is_null(value):
        return []
    if isinstance(value, yaml.SequenceNode) and flag not in _JSON_LISTS and "." not in flag:
        items = [_text(flag, item) for item in value.value]
        if flag in ROLE_FLAGS:
            # An item is one argument, or a flag with its value.
            words = (item if re.match(r"-[\w.-]+\s", item) else shlex.quote(item) for item in items)
            return [f"{flag}={' '.join(words)}"]
        return [flag, *items] if items else []
    if known_flags().get(flag) or flag == "--dry-run":
        negation = [f"--no-{flag[2:]}"] if f"--no-{flag[2:]}" in known_flags() else []
        return switch_flags([flag, *negation], _text(flag, value), f"{place}: {flag[2:]}")
    if flag in known_flags() and flag not in _SETTINGS and (is_on := yaml_file.boolean(value)) is not None:
        return [flag] * is_on  # as vLLM does, for flags such as --hf-token, whose value may be left out
    return [f"{flag}={_text(flag, value)}"]


def _text(flag: str, node: yaml.Node) -> str:
    if yaml_file.is_null(node):
        raise YamlMistake(node, f"an item of {flag[2:]} is empty")
    if not isinstance(node, yaml.ScalarNode):
        try:
            return json.dumps(yaml_file.value_of(node))
        except TypeError:
            raise YamlMistake(node, f"{flag[2:]} holds a value that JSON cannot") from None
    text = str(node.value)
    if node.style:  # quoted, or a block, which ends in a newline even where it holds one word
        return text if len(text.split()) > 1 or node.style not in "|>" else text.strip()
    if "." in flag and (is_on := yaml_file.boolean(node)) is not None:
        return json.dumps(is_on)
    return text if flag in _TEXT_SETTINGS else yaml_file.number_text(text)
