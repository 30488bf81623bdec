"""The names that the Python files of one release define. A file is parsed only when it is needed."""

import ast
import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_TOP_LEVEL = re.compile(r"\n(?:def|class) (\w+)")
_MEMBER = re.compile(r"\n {4,}(?:(?:async )?def (\w+)|self\.(\w+)(?::| = ))|\n    (\w+): ")


@dataclass(frozen=True, eq=False)
class Definition:
    """What gives a name its meaning: a module, class, function, import or parameter, or else a value or annotation."""

    name: str
    node: ast.AST
    scope: "Definition | None" = None  # None for a module

    @property
    def module(self) -> str:
        return self.scope.module if self.scope else self.name

    @property
    def is_vllms(self) -> bool:
        return self.module.partition(".")[0] == "vllm"

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @functools.cached_property
    def names(self) -> dict[str, list["Definition"]]:
        """What a module, class or function binds."""
        names = defaultdict(list)
        for node in nodes_in(self.node) if isinstance(self.node, FUNCTIONS) else statements_in(self.node):
            for name, value in _bindings(node):
                names[name].append(Definition(name, value, self))
        return dict(names)

    @functools.cached_property
    def members(self) -> dict[str, list["Definition"]]:
        """A class's own, with what its methods set on `self`."""
        members = {name: list(found) for name, found in self.names.items()}
        for method in (each for found in self.names.values() for each in found if isinstance(each.node, FUNCTIONS)):
            for target, value in (pair for node in statements_in(method.node) for pair in _bindings(node)):
                if (name := target.removeprefix("self.")) != target:
                    members.setdefault(name, []).append(Definition(name, value, method))
        return members


def read_package(folder: Path, name: str) -> dict[str, str]:
    """Each module's text. A package's own is under `name.__init__`."""
    return {
        ".".join((name, *path.relative_to(folder).with_suffix("").parts)): path.read_text()
        for path in folder.rglob("*.py")
    }


class Release:
    def __init__(self, texts: Mapping[str, str], users: "Release | None" = None) -> None:
        """`users` has further modules, which releases share."""
        self._users = users
        self.texts = {name.removesuffix(".__init__"): text for name, text in texts.items()}
        self._packages = {name.rpartition(".")[0] for name in texts}
        self._modules: dict[str, Definition] = {}

    def module(self, name: str) -> Definition | None:
        if name not in self._modules and (name in self.texts or name in self._packages):
            self._modules[name] = Definition(name, ast.parse(self.texts.get(name, "")))
        return self._modules.get(name) or (self._users and self._users.module(name))

    def find(self, module: str, name: str) -> list[Definition]:
        """What `from module import name` would give."""
        if (found := self.module(module)) is None:
            return []
        if own := [each for each in found.names.get(name, ()) if self.source_of(each) != (module, name)]:
            return own
        if submodule := self.module(f"{module}.{name}"):
            return [submodule]
        starred = (self.source_of(each) for each in found.names.get("*", ()))
        return [each for source in starred if source for each in self.find(source[0], name)]

    def source_of(self, found: Definition) -> tuple[str, str] | None:
        """The module and the name that an import from a module takes."""
        if not isinstance(node := found.node, ast.ImportFrom):
            return None
        package = found.module.split(".")
        package = package[: len(package) - node.level + (found.module in self._packages)] if node.level else []
        name = next(alias.name for alias in node.names if (alias.asname or alias.name) == found.name)
        return ".".join(filter(None, (*package, node.module))), name

    def new_home(self, module: str, name: str) -> str:
        """Of the modules that define a class or function of this name, the one that is named most like `module`."""
        return next(
            iter(difflib.get_close_matches(module, self._modules_by_top_level_name.get(name, ()), n=1, cutoff=0)), ""
        )

    def calls(self, method: str) -> bool:
        """By a dot, or by a string as in `collective_rpc`. A method's call of its parent does not count."""
        pattern = re.compile(rf"""(?<!super\(\))\.{method}\b|["']{method}["']""")
        likely_first = (self.texts.get(name, "") for name in (*self._modules, *self.texts))
        return any(method in text and pattern.search(text) for text in likely_first)

    @functools.cached_property
    def _modules_by_top_level_name(self) -> dict[str, set[str]]:
        return self._index(_TOP_LEVEL)

    @functools.cached_property
    def modules_by_member(self) -> dict[str, set[str]]:
        """Where a class of vLLM's seems to have a member of each name."""
        return self._index(_MEMBER)

    def _index(self, pattern: re.Pattern[str]) -> dict[str, set[str]]:
        modules = defaultdict(set)
        for module, text in self.texts.items():
            if ".models." in module:  # much of the text, and nothing that Baton names
                continue
            for groups in set(pattern.findall(text)):
                modules["".join(groups)].add(module)
        return dict(modules)


def nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Those that belong to the scope itself, and not to a class or function inside it."""
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            waiting.extend(ast.iter_child_nodes(node))


def statements_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Like `nodes_in`, but in their order, and much quicker."""
    for part in ("body", "handlers", "orelse", "finalbody"):
        for node in getattr(scope, part, ()):
            yield node
            if hasattr(node, "body") and not isinstance(node, (ast.ClassDef, *FUNCTIONS)):
                yield from statements_in(node)


def _bindings(node: ast.AST) -> Iterable[tuple[str, ast.AST]]:
    """A loop's variable gets what it loops over, since a container counts as its items."""
    match node:
        case ast.Assign():
            return (pair for target in node.targets for pair in _assigned(target, node.value))
        case ast.AnnAssign():
            return _assigned(node.target, without_quotes(node.annotation))
        case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.arg(name):
            return [(name, node)]
        case ast.ImportFrom() | ast.Import():
            return ((alias.asname or alias.name.partition(".")[0], node) for alias in node.names)
        case ast.NamedExpr(target, value) | ast.For(target, value) | ast.comprehension(target, value):
            return _assigned(target, value)
        case ast.withitem(value, ast.expr() as target):
            return _assigned(target, value)
        case ast.Call(ast.Name("isinstance"), [ast.Name(name), classes]):
            return [(name, classes)]
    return ()


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            yield from (pair for each in zip(targets, values, strict=True) for pair in _assigned(*each))
        case ast.Tuple(targets), _:
            yield from (pair for each in targets for pair in _assigned(each, value))
        case ast.Name(name), _:
            yield name, value
        case ast.Attribute(ast.Name("self"), name), _:
            yield f"self.{name}", value


def without_quotes(annotation: ast.expr) -> ast.expr:
    if not any(isinstance(node, ast.Constant) and isinstance(node.value, str) for node in ast.walk(annotation)):
        return annotation
    try:
        return ast.parse(ast.unparse(annotation).replace("'", ""), mode="eval").body
    except SyntaxError:  # the quotes were those of a Literal
        return annotation
