"""Compares what Baton uses of the pinned vLLM with another release."""

import ast
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from scripts.check_vllm.release import Definition, Release, parameters

# Baton carries these, or depends on their defaults. So a new field matters, though no line of Baton names it.
WATCHED = (
    ("vllm.sampling_params", "SamplingParams"),
    ("vllm.sampling_params", "StructuredOutputsParams"),
    ("vllm.v1.engine", "EngineCoreRequest"),
    ("vllm.v1.engine", "EngineCoreOutput"),
    ("vllm.v1.engine", "EngineCoreOutputs"),
    ("vllm.v1.core.sched.output", "CachedRequestData"),
    ("vllm.config.cache", "CacheConfig"),
    ("vllm.config.scheduler", "SchedulerConfig"),
    ("vllm.config.kv_transfer", "KVTransferConfig"),
)


@dataclass(frozen=True, order=True)
class Finding:
    is_certain: bool  # to break Baton; otherwise it is one to read
    place: str
    text: str


class Comparison:
    def __init__(self, pinned: Release, other: Release, own_names: Container[str] = ()) -> None:
        """`own_names` are attributes of Baton's, which may be in vLLM by chance."""
        self._pinned, self._other, self._own_names = pinned, other, own_names

    def findings(self, files: Iterable[Path], root: Path) -> list[Finding]:
        found = {each for module, name in WATCHED for each in self._fields(module, name)}
        for path in files:
            found.update(
                Finding(is_certain, f"{path.relative_to(root)}:{node.lineno}", text)
                for is_certain, node, text in self._of_file(ast.parse(path.read_text()))
            )
        return sorted(found)

    def _of_file(self, tree: ast.Module) -> Iterator[tuple[bool, ast.stmt | ast.expr, str]]:
        imported: dict[str, tuple[str, str]] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (module := node.module or "").partition(".")[0] == "vllm":
                for alias in node.names:
                    imported[alias.asname or alias.name] = module, alias.name
                    if not self._other.has(module, alias.name):
                        elsewhere = self._other.modules_defining(alias.name)
                        now = f"has moved to {', '.join(elsewhere)}" if elsewhere else "is gone"
                        yield True, node, f"{module}.{alias.name} {now}"
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                bases = [imported[base.id] for base in node.bases if isinstance(base, ast.Name) and base.id in imported]
                yield from (each for base in bases for each in self._overrides(node, base))
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in imported:
                yield from self._call(node, imported[node.func.id])
            elif isinstance(node, ast.Attribute) and self._is_gone(node.attr):
                yield True, node, f"nothing in vLLM has the attribute {node.attr} any more"

    def _is_gone(self, name: str) -> bool:
        is_vllms = name in self._pinned.defined_names and name not in self._own_names
        return is_vllms and name not in self._other.defined_names

    def _overrides(self, ours: ast.ClassDef, base: tuple[str, str]) -> Iterator[tuple[bool, ast.stmt, str]]:
        before, after = (each.members(each.find(*base)) for each in (self._pinned, self._other))
        for method in ours.body:
            if not (isinstance(method, ast.FunctionDef) and method.name in before and after):
                continue
            name, old = f"{base[1]}.{method.name}", parameters(before[method.name])
            if method.name not in after:
                heirs = [other for other in sorted(after.keys() - before.keys()) if parameters(after[other]) == old]
                yield True, method, f"{name} is gone" + (f", and may now be {' or '.join(heirs)}" if heirs else "")
            elif method.name in self._pinned.called_methods and method.name not in self._other.called_methods:
                yield True, method, f"{name} is no longer called"
            elif (new := parameters(after[method.name])) != old:
                yield not method.args.kwarg, method, f"{name} {_change(old, new)}"

    def _call(self, call: ast.Call, callee: tuple[str, str]) -> Iterator[tuple[bool, ast.expr, str]]:
        old, new = (_arguments(each, each.find(*callee)) for each in (self._pinned, self._other))
        if new and old != new:
            given = {keyword.arg for keyword in call.keywords} | set(old[: len(call.args)])
            shifts = old[: len(call.args)] != new[: len(call.args)]
            is_certain = shifts or bool(given & set(old) - set(new))
            if is_certain or not any(name == callee[1] for _, name in WATCHED):
                yield is_certain, call, f"{callee[1]} {_change(old, new)}"
        for keyword in call.keywords:
            is_setting = callee[1].endswith("Config") and isinstance(keyword.value, ast.Constant)
            if is_setting and "_" in str(value := keyword.value.value):
                for refusal in _refusals(self._other, value) - _refusals(self._pinned, value):
                    yield False, keyword.value, f"vLLM has a new error about {value}: {refusal}"

    def _fields(self, module: str, name: str) -> Iterator[Finding]:
        before, after = (_fields_of(each, each.find(module, name)) for each in (self._pinned, self._other))
        for field in before.keys() | after.keys():
            if field not in after:
                yield Finding(False, name, f"{field} is gone")
            elif field not in before:
                yield Finding(False, name, f"{field}: {after[field]} is new")
            elif before[field] != after[field]:
                yield Finding(False, name, f"{field} was {before[field]}, and is {after[field]}")


def _change(old: list[str], new: list[str]) -> str:
    added, removed = [each for each in new if each not in old], [each for each in old if each not in new]
    changes = [
        f"{verb} {', '.join(names)}" for verb, names in (("now takes", added), ("no longer takes", removed)) if names
    ]
    return ", and ".join(changes) or "takes its arguments in another order"


def _fields_of(release: Release, found: Definition | None) -> dict[str, str]:
    fields = {name: node for name, node in release.members(found).items() if isinstance(node, ast.AnnAssign)}
    return {name: ast.unparse(node).partition(": ")[2] for name, node in fields.items()}


def _arguments(release: Release, found: Definition | None) -> list[str]:
    if found and isinstance(found.node, ast.ClassDef):
        return parameters(release.members(found).get("__init__"))[1:] or list(_fields_of(release, found))
    return parameters(found.node if found else None)


def _refusals(release: Release, value: str) -> set[str]:
    """The messages of errors that name a setting's value."""
    trees = (release.tree(module) for module, text in release.texts.items() if value in text)
    errors = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Raise))
    texts = ("".join(str(each.value) for each in ast.walk(error) if isinstance(each, ast.Constant)) for error in errors)
    return {text for text in texts if value in text}
