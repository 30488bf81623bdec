"""The file of `--keys`. No message quotes it, as any part of it may be a key."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from baton.common.errors import StartError

MAX_BYTES = 1 << 20

Key = Annotated[str, msgspec.Meta(pattern=r"^[!-~]+$")]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=10**12)]


class NamedKey(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    key: Key | Annotated[list[Key], msgspec.Meta(min_length=1)]  # several, while one replaces another
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1e6)] = 1.0
    tokens_per_minute: Limit | None = None
    models: str | list[str] | None = None
    admin: bool = False
    requests_per_minute: Limit | None = None
    concurrent_requests: Limit | None = None
    share_cache: Name | None = None  # teams that give the same name share one cache


_FIELDS = ", ".join(NamedKey.__struct_fields__)


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def read_key_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartError(f"cannot read --keys {path}: {error.strerror}") from None


def parse_keys(text: bytes, path: Path) -> list[NamedKey]:
    if len(text) > MAX_BYTES:
        raise StartError(f"--keys {path} is over {MAX_BYTES} bytes")
    try:
        # As nodes, since a key such as 0123 must stay the text that it is.
        document = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise StartError(f"--keys {path}{f', line {mark.line + 1}' if mark else ''}: not YAML") from None
    if isinstance(document, yaml.MappingNode) and [name.value for name, _ in document.value] == ["keys"]:
        document = document.value[0][1]
    if not isinstance(document, yaml.SequenceNode):  # an empty file may be one that is being written
        raise StartError(f"--keys {path} must be a list such as `- {{name: search, key: ...}}`, or `[]` for no key")
    entries: list[NamedKey] = []
    names, keys = set[str](), set[str]()
    for node in document.value:
        try:
            entry = msgspec.convert(_fields(node), NamedKey, strict=False)
            if entry.name in names or not keys.isdisjoint(listed(entry.key)):
                raise ValueError("an earlier entry has this name or this key")
        except ValueError as error:
            why = re.sub(
                r"Object contains unknown field .*", f"its fields can be {_FIELDS}", str(error), flags=re.DOTALL
            )
            raise StartError(f"--keys {path}, line {node.start_mark.line + 1}: {why}") from None
        entries.append(entry)
        names.add(entry.name)
        keys.update(listed(entry.key))
    return entries


def _fields(node: yaml.Node) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"an entry has the fields {_FIELDS}")
    fields: dict[str, Any] = {_text(name).replace("-", "_"): _value(value) for name, value in node.value}
    if len(fields) < len(node.value):
        raise ValueError("a field is given twice")
    if isinstance(limit := fields.get("tokens_per_minute"), str):
        fields["tokens_per_minute"] = limit.replace("_", "")  # as YAML groups digits
    if isinstance(admin := fields.get("admin"), str):
        fields["admin"] = yaml.SafeLoader.bool_values.get(admin.lower(), admin)
    return fields


def _value(node: yaml.Node) -> str | list[str]:
    return list(map(_text, node.value)) if isinstance(node, yaml.SequenceNode) else _text(node)


def _text(node: yaml.Node) -> str:
    """An empty `models:` must not mean every model."""
    if not isinstance(node, yaml.ScalarNode) or node.tag.endswith(":null"):
        raise ValueError("a field is empty, or has fields of its own")
    return str(node.value).strip()
