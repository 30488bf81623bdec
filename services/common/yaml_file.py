"""YAML that people write by hand. It is kept as nodes, since a key such as 0123 must stay the text that it is.

Any part of a file may be a secret, so no message quotes a value.
"""

import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from baton.common.errors import StartError

MAX_BYTES = 1 << 20

_MOST_NODES = 500_000  # aliases of aliases make billions out of a few lines
_STANDARD_TAG = "tag:yaml.org,2002:"
# PyYAML takes 1e5 for text. This is too short to be a commit's hash.
_EXPONENT = re.compile(r"[-+]?\d{1,3}(?:\.\d+)?[eE][-+]?\d{1,2}$")
_VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*(?=[}:?+-])|^\$[A-Z_]+[A-Z0-9_]*$|^\$\([A-Z_]+[A-Z0-9_]*\)$")


class YamlMistake(ValueError):
    def __init__(self, node: yaml.Node, why: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {why}")


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_implicit_resolver(f"{_STANDARD_TAG}float", _EXPONENT, list("-+0123456789"))
_Loader.add_constructor(f"{_STANDARD_TAG}timestamp", lambda loader, node: node.value)  # JSON has no dates


def read_bytes(path: Path, name: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartError(f"cannot read {name}: {error.strerror}") from None


def compose(text: bytes, name: str) -> yaml.Node | None:
    """None for a file with nothing in it."""
    if len(text) > MAX_BYTES:
        raise StartError(f"{name} is over {MAX_BYTES} bytes")
    try:
        documents = [each for each in yaml.compose_all(text, _Loader) if not is_null(each)]
        if len(documents) > 1:
            raise YamlMistake(documents[1], "a second document follows `---`; join the two")
        for document in documents:
            _check(document)
    except YamlMistake as error:
        raise StartError(f"{name}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartError(f"{name}{line}: not YAML: {_cause(error, text)}") from None
    except yaml.YAMLError:
        raise StartError(f"{name}: not YAML; save it as UTF-8 text") from None
    except RecursionError:
        raise StartError(f"{name}: not YAML that can be read, as it nests too deeply") from None
    return documents[0] if documents else None


def walk(node: yaml.Node) -> Iterator[yaml.Node]:
    """Follows aliases."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, yaml.CollectionNode):
            waiting += itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value


def fields(node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The nodes of each name and its value, with what `<<` merges in. A name's `-` becomes `_`."""
    _Loader("").flatten_mapping(node)
    return {_name(key): (key, value) for key, value in node.value}


def is_null(node: yaml.Node) -> bool:
    return node.tag == f"{_STANDARD_TAG}null"


def is_blank(node: yaml.Node) -> bool:
    """Unlike `null`, this is also what a template leaves of a variable that was not set."""
    return is_null(node) and not node.value


def boolean(node: yaml.Node) -> bool | None:
    return _Loader.bool_values.get(node.value.lower()) if node.tag == f"{_STANDARD_TAG}bool" else None


def number_text(text: str) -> str:
    """100_000, 1e5 and 0x186a0 in plain digits. Anything else stays as it is."""
    if re.fullmatch(r"\d+(_\d+)+|0x[\da-fA-F]+", text):
        return str(int(text, 16 if "x" in text else 10))
    if _EXPONENT.match(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def value_of(node: yaml.Node) -> Any:
    try:
        return _Loader("").construct_document(node)
    except (yaml.YAMLError, ValueError, LookupError):
        raise YamlMistake(node, "a value does not fit its YAML type") from None


def _check(document: yaml.Node) -> None:
    seen: set[yaml.Node] = set()
    for count, node in enumerate(walk(document)):
        if count > _MOST_NODES:
            raise YamlMistake(document, "its aliases repeat without end, or too often")
        if node in seen:
            continue
        seen.add(node)
        if not node.tag.startswith(_STANDARD_TAG) or "python/" in node.tag:
            raise YamlMistake(node, "a `!` begins a tag, and Baton knows none, such as !ENV; quote a value with one")
        if isinstance(node, yaml.ScalarNode) and (found := _VARIABLE.search(node.value.strip())):
            variable = f"{found[0]}}}" if "{" in found[0] else "a $VARIABLE"
            raise YamlMistake(node, f"Baton does not fill in {variable}; write its value, as `envsubst` would")
        if isinstance(node, yaml.MappingNode):
            _check_names(node)
    for node in seen:
        if isinstance(node, yaml.MappingNode):
            fields(node)


def _check_names(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise YamlMistake(key, "a name must be text; a template's {{ ... }} has to be filled in first")
        if (name := _name(key)) in lines and name != "<<":
            raise YamlMistake(key, f"this name is given twice, first on line {lines[name]}")
        lines[name] = key.start_mark.line + 1


def _name(key: yaml.Node) -> str:
    return str(key.value).strip().lstrip("-").replace("-", "_")


def _cause(error: yaml.MarkedYAMLError, text: bytes) -> str:
    """PyYAML's own words would quote the name of an alias, an anchor or a tag, which a key can be taken for."""
    said = f"{error.context} {error.problem}"
    if "alias" in said:
        return 'a `*` begins an alias, which needs an anchor before it; quote a plain one, as in "*"'
    if "anchor" in said or "tag" in said:
        return "an `&` or a `!` begins an anchor or a tag; quote a value that begins with one"
    if "flow" in said and b"${" in text:
        return "Baton does not fill in ${VAR}; write its value, as `envsubst` would"
    if "\N{NO-BREAK SPACE}".encode() in text:
        return f"{error.problem}; the file has no-break spaces, which YAML does not take for spaces"
    return str(error.problem)
