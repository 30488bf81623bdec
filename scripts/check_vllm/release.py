"""The Python files of one vLLM release."""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DEFINED = re.compile(r"\b(?:def|class) (\w+)|\.(\w+)\s*(?::[^=\n]+)?=[^=]|^\s*(\w+)\s*(?::|=[^=])", re.MULTILINE)


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.stmt


class Release:
    def __init__(self, package: Path) -> None:
        self.texts = {
            ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
            for path in package.rglob("*.py")
        }
        self._trees: dict[str, ast.Module] = {}

    @functools.cached_property
    def defined_names(self) -> set[str]:
        return {name for text in self.texts.values() for names in _DEFINED.findall(text) for name in names}

    @functools.cached_property
    def called_methods(self) -> set[str]:
        """By a dot, or by a string as in `collective_rpc`. A method's call of its parent does not count."""
        called = re.compile(r"""(?<!super\(\))\.(\w+)\(|["'](\w+)["']""")
        return {name for text in self.texts.values() for names in called.findall(text) for name in names}

    def tree(self, module: str) -> ast.Module:
        if module not in self._trees:
            self._trees[module] = ast.parse(self.texts.get(module, ""))
        return self._trees[module]

    def has(self, module: str, name: str) -> bool:
        is_lazy = "def __getattr__" in (text := self.texts.get(module, "")) and f'"{name}"' in text
        return f"{module}.{name}" in self.texts or is_lazy or self.find(module, name) is not None

    def find(self, module: str, name: str) -> Definition | None:
        """Follows imports to where the name is defined."""
        for node in statements(self.tree(module).body):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        source = self._absolute(module, node)
                        return (source != module and self.find(source, alias.name)) or Definition(module, node)
            elif name in names_of(node):
                return Definition(module, node)
        return None

    def modules_defining(self, name: str) -> list[str]:
        pattern = re.compile(rf"^(?:def|class) {name}\b", re.MULTILINE)
        return [module for module, text in self.texts.items() if name in text and pattern.search(text)]

    def members(self, found: Definition | None) -> dict[str, ast.stmt]:
        """A class's fields and methods, inherited ones too."""
        if not (found and isinstance(found.node, ast.ClassDef)):
            return {}
        members: dict[str, ast.stmt] = {}
        for base in reversed(found.node.bases):
            if isinstance(base, ast.Name):
                members |= self.members(self.find(found.module, base.id))
        return members | {name: node for node in statements(found.node.body) for name in names_of(node)}

    def _absolute(self, module: str, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        is_package = any(other.startswith(f"{module}.") for other in self.texts)
        parts = module.split(".")
        return ".".join(filter(None, [*parts[: len(parts) - node.level + is_package], node.module]))


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from statements(node.body + node.orelse)
        else:
            yield node


def names_of(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def parameters(node: ast.stmt | None) -> list[str]:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return []
    return [each.arg for each in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
