"""Reads the file of `--keys`. No error message quotes the file, since any part of it may be a key."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from baton.common import yaml_file
from baton.common.errors import StartError
from baton.common.service_tier import ServiceTier
from baton.common.yaml_file import YamlMistake

Key = Annotated[str, msgspec.Meta(pattern=r"^[!-~]+$")]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=10**12)]


class NamedKey(msgspec.Struct):
    name: Name
    key: Key | Annotated[list[Key], msgspec.Meta(min_length=1)]  # several, while one replaces another
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1e6)] = 1.0
    tokens_per_minute: Limit | None = None
    models: list[str] | None = None
    admin: bool = False
    requests_per_minute: Limit | None = None
    concurrent_requests: Limit | None = None
    share_cache: Name | None = None  # teams that give the same name share one cache
    service_tier: ServiceTier = ServiceTier.DEFAULT


_FIELDS = ", ".join(NamedKey.__struct_fields__)


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def read_key_file(path: Path) -> bytes:
    return yaml_file.read_bytes(path, f"--keys {path}")


def parse_keys(text: bytes, path: Path) -> list[NamedKey]:
    document = yaml_file.compose(text, f"--keys {path}")
    entries: list[NamedKey] = []
    names, keys = set[str](), set[str]()
    try:
        if isinstance(document, yaml.MappingNode):
            document = _under_keys(document)
        if not isinstance(document, yaml.SequenceNode):  # an empty file may be one that is being written
            raise StartError(f"--keys {path} must be a list such as `- {{name: search, key: ...}}`, or `[]` for no key")
        for node in document.value:
            entry = _entry(node)
            if entry.name in names or not keys.isdisjoint(listed(entry.key)):
                raise YamlMistake(node, "an earlier entry has this name or this key")
            entries.append(entry)
            names.add(entry.name)
            keys.update(listed(entry.key))
    except YamlMistake as error:
        raise StartError(f"--keys {path}, {error}") from None
    return entries


def _under_keys(document: yaml.MappingNode) -> yaml.Node | None:
    """Returns the list under `keys:`. Other top-level fields may only hold anchors that the list uses."""
    fields = yaml_file.fields(document)
    if "keys" not in fields:
        return None
    _, entries = fields.pop("keys")
    used = set(yaml_file.walk(entries))
    for name, (key, value) in fields.items():
        if not name.startswith("x_") and used.isdisjoint(yaml_file.walk(value)):
            raise YamlMistake(key, "no entry of `keys` uses this; remove it, or begin its name with x-")
    return entries


def _entry(node: yaml.Node) -> NamedKey:
    if not isinstance(node, yaml.MappingNode):
        raise YamlMistake(node, f"an entry has the fields {_FIELDS}")
    given: dict[str, Any] = {}
    for name, (key, value) in yaml_file.fields(node).items():
        if name not in NamedKey.__struct_fields__:
            raise YamlMistake(key, f"an entry has an unknown field; its fields can be {_FIELDS}")
        if name == "models" and yaml_file.is_blank(value):
            raise YamlMistake(key, 'a field is empty: `models` takes names, "*" for all or [] for none')
        if not yaml_file.is_null(value):
            given[name] = _value(name, value)
    try:
        return msgspec.convert(given, NamedKey, strict=False)
    except msgspec.ValidationError as error:
        raise YamlMistake(node, str(error)) from None


def _value(field: str, node: yaml.Node) -> Any:
    match field:
        case "name":
            return _text(node)
        case "key":
            return _texts(node) if isinstance(node, yaml.SequenceNode) else _text(node)
        case "models":
            return _models(node)
        case "admin":
            return yaml.SafeLoader.bool_values.get(_text(node).lower(), _text(node))
        case "service_tier":
            if _text(node).lower() not in list(ServiceTier):
                raise YamlMistake(node, "service_tier is `default` or `flex`")
            return _text(node).lower()
        case "share_cache":
            # If `true` or `false` counted as a name, all teams that wrote it would share one cache by accident.
            shares = yaml.SafeLoader.bool_values.get(_text(node).lower())
            if shares:
                raise YamlMistake(node, "share_cache takes a name, which the teams that share all give")
            return _text(node) if shares is None else None
    return yaml_file.number_text(_text(node))


def _models(node: yaml.Node) -> list[str] | None:
    texts = _texts(node) if isinstance(node, yaml.SequenceNode) else _text(node).replace(",", "\n").split("\n")
    names = [text.strip() for text in texts]
    if not all(names):
        raise YamlMistake(node, "a model's name is empty")
    if any("*" in name and name != "*" for name in names):
        raise YamlMistake(node, 'models takes no pattern with `*`: name each model, or give "*" alone for all')
    return None if "*" in names else names


def _texts(node: yaml.Node) -> list[str]:
    return list(map(_text, node.value))


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or yaml_file.is_null(node):
        raise YamlMistake(node, "a value is empty, or has parts of its own")
    return str(node.value).strip()
