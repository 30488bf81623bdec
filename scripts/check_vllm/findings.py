"""Compares what Baton uses of the pinned vLLM with another release."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from scripts.check_vllm.inference import Inference, Types, inner_scopes
from scripts.check_vllm.release import FUNCTIONS, Definition, Release, nodes_in
from scripts.check_vllm.signatures import Signature, fields_of

# Baton carries these, or depends on their defaults. So a new field matters, though no line of Baton names it.
WATCHED = (
    "SamplingParams",
    "StructuredOutputsParams",
    "EngineCoreRequest",
    "EngineCoreOutput",
    "EngineCoreOutputs",
    "CacheConfig",
    "SchedulerConfig",
    "KVTransferConfig",
)


class Finding(NamedTuple):
    breaks: bool  # otherwise it is a change to read
    text: str
    module: str = ""  # of Baton's
    line: int = 0


class Comparison:
    """The first three arguments have the texts of modules. `own_names` are the fields of Baton's messages."""

    def __init__(
        self,
        baton: Mapping[str, str],
        pinned: Mapping[str, str],
        other: Mapping[str, str],
        own_names: Iterable[str] = (),
    ) -> None:
        self._own = own = Release(baton)
        self._scopes = [scope for name in own.texts for scope in _all_scopes(own.module(name))]
        self._own_names = {*own_names, *(name for each in self._scopes if each.is_class for name in each.members)}
        self._pinned, self._other = (Inference(Release(each, own), self._own_names) for each in (pinned, other))
        for inference in (self._pinned, self._other):
            inference.learn_classes_in_use(self._scopes)

    def findings(self) -> set[Finding]:
        watched = (each for each in self._pinned.classes_in_use if each.name in WATCHED)
        found = {Finding(False, text) for each in watched for text in self._changed_fields(each)}
        for scope in self._scopes:
            for node in nodes_in(scope.node):
                found.update(Finding(*each, scope.module, node.lineno) for each in self._of_node(node, scope))
        return found

    def _of_node(self, node: ast.AST, scope: Definition) -> Iterator[tuple[bool, str]]:
        match node:
            case ast.ImportFrom(str(module), names):
                yield from (each for alias in names for each in self._import(module, alias.name))
            case ast.Attribute(ast.Call(ast.Name("super"))):
                pass  # its override is judged
            case ast.Attribute():
                yield from self._attribute(node, scope)
            case ast.Call():
                yield from self._call(node, scope)
                yield from self._new_errors(node)
                yield from (each for named in _attributes_named_in(node) for each in self._attribute(named, scope))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if scope.is_class:
                method = next(each for each in scope.names[name] if each.node is node)
                yield from self._constructor(method, scope) if name == "__init__" else self._method(method)

    def _import(self, module: str, name: str) -> Iterator[tuple[bool, str]]:
        if self._pinned.release.find(module, name) and not self._other.release.find(module, name):
            home = self._other.release.new_home(module, name)
            yield True, f"{module}.{name} " + (f"has moved to {home}" if home else "is gone")

    def _attribute(self, node: ast.Attribute, scope: Definition) -> Iterator[tuple[bool, str]]:
        owners = self._pinned.owners(node, scope)
        before = _vllms_members(self._pinned, owners.types, node.attr)
        if not before or (owners.is_guess and node.attr in self._own_names):
            return
        heirs = {each for owner in owners.types for each in self._heirs(owner)}
        now = self._other.of(node.value, scope)
        if _vllms_members(self._other, heirs | now, node.attr):
            return
        if not heirs and (not any(each.is_class for each in owners.types) or self._other.classes_with(node.attr)):
            return  # its module's import is reported, or its class may only have another name
        yield True, f"{node.attr} is gone from {' and '.join(sorted(set(map(_owner_of, before))))}"

    def _heirs(self, found: Definition) -> Types:
        """What a class or module of the pinned release is in the other one."""
        release = self._other.release
        if not found.is_vllms:
            return {found}
        if found.scope is None:
            return set(filter(None, [release.module(found.name)]))
        same = release.find(found.module, found.name)
        return self._other.of_definitions(same or release.find(release.new_home(found.module, found.name), found.name))

    def _method(self, ours: Definition) -> Iterator[tuple[bool, str]]:
        before, after = self._pinned.overridden(ours), self._other.overridden(ours)
        if before and after:
            own, old, new = (Signature.of(each, self._pinned) for each in (ours, before, after))
            if self._pinned.release.calls(ours.name) and not self._other.release.calls(ours.name):
                yield True, f"{_title(before)} is no longer called"
            elif own and old and new and (change := old.change_to(new)):
                yield not own.can_replace(new), f"{_title(before)} {change}"
        elif before:
            yield True, f"{_title(before)} is gone{self._hint_at_new_name(ours, before)}"
        elif after:
            yield True, f"{_title(after)} is new, and Baton's own method of that name would replace it"

    def _constructor(self, ours: Definition, owner: Definition) -> Iterator[tuple[bool, str]]:
        """Of a plug-in, which vLLM makes as it would make the parent. Baton's own calls are judged as calls."""
        before, after = self._pinned.overridden(ours), self._other.overridden(ours)
        is_plugin = not any(re.search(rf"(?<!class )\b{owner.name}\(", text) for text in self._own.texts.values())
        if before and after and is_plugin:
            own, old, new = (Signature.of(each, self._pinned) for each in (ours, before, after))
            if own and old and new and own.required & set(old.names) - set(new.names):
                yield True, f"{_title(before)} {old.change_to(new)}"

    def _hint_at_new_name(self, ours: Definition, gone: Definition) -> str:
        """Only if exactly one new method has its parameters and its result."""
        assert ours.scope
        methods = (each for owner in self._other.ancestry(ours.scope) for each in inner_scopes(owner))
        new = (each for each in methods if not self._pinned.member(ours.scope, each.name))
        alike = {each.name for each in new if _annotations(each) == _annotations(gone)}
        return f", and may now be {alike.pop()}" if len(alike) == 1 else ""

    def _call(self, call: ast.Call, scope: Definition) -> Iterator[tuple[bool, str]]:
        before, after = (_callee(each, call, scope) for each in (self._pinned, self._other))
        old, new = before and Signature.of(before, self._pinned), after and Signature.of(after, self._other)
        if before and old and new and (change := old.change_to(new)):
            breaks = old.breaks_call(new, call) and not old.breaks_call(old, call)
            if breaks or before.name not in WATCHED:
                yield breaks, f"{_title(before)} {change}"

    def _new_errors(self, call: ast.Call) -> Iterator[tuple[bool, str]]:
        """About a value, such as `kv_both`, that Baton gives to one of vLLM's configs."""
        for keyword in call.keywords if ast.unparse(call.func).endswith("Config") else ():
            if isinstance(keyword.value, ast.Constant) and "_" in (value := str(keyword.value.value)):
                for error in self._errors_naming(value, self._other) - self._errors_naming(value, self._pinned):
                    yield False, f"vLLM has a new error about {value}: {error}"

    def _errors_naming(self, value: str, inference: Inference) -> set[str]:
        """In the packages that hold the parents of Baton's classes. Those of other connectors do not matter."""
        parents = (each for scope in self._scopes for each in inference.ancestry(scope) if each.is_vllms)
        packages, release = {each.module.rpartition(".")[0] for each in parents}, inference.release
        modules = (
            name for name, text in release.texts.items() if name.rpartition(".")[0] in packages and value in text
        )
        nodes = (node for module in map(release.module, modules) if module for node in ast.walk(module.node))
        return {text for node in nodes if isinstance(node, ast.Raise) and value in (text := _constants_in(node))}

    def _changed_fields(self, found: Definition) -> Iterator[str]:
        before = _declarations(found, self._pinned)
        after = {name: text for heir in self._heirs(found) for name, text in _declarations(heir, self._other).items()}
        for name in before.keys() | after.keys():
            if name not in after:
                yield f"{found.name}.{name} is gone"
            elif name not in before:
                yield f"{found.name}.{name} is new: {after[name]}"
            elif before[name] != after[name]:
                yield f"{found.name}.{name} was {before[name]}, and is {after[name]}"


def _all_scopes(scope: Definition | None) -> list[Definition]:
    return [scope, *(each for inner in inner_scopes(scope) for each in _all_scopes(inner))] if scope else []


def _attributes_named_in(call: ast.Call) -> list[ast.Attribute]:
    """By a string or a keyword."""
    match call:
        case ast.Call(ast.Name("getattr" | "patch" | "patched"), [owner, ast.Constant(str(name)), *_]):
            return [ast.Attribute(owner, name)]
        case ast.Call(ast.Name("replace"), [owner], keywords):
            return [ast.Attribute(owner, each.arg) for each in keywords if each.arg]
    return []


def _vllms_members(inference: Inference, owners: Types, name: str) -> list[Definition]:
    """For each owner, the nearest definition that is vLLM's."""
    nearest = (next((each for each in inference.member(owner, name) if each.is_vllms), None) for owner in owners)
    return list(filter(None, nearest))


def _callee(inference: Inference, call: ast.Call, scope: Definition) -> Definition | None:
    """The function or class of vLLM's that is called, if that is certain."""
    function = call.func
    if isinstance(function, ast.Attribute) and ast.unparse(function.value) == "super()":
        return inference.overridden(Definition(function.attr, function, scope.scope))
    name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)
    callees = [each for each in inference.of(function, scope) if each.name == name]
    if isinstance(function, ast.Attribute) and inference.owners(function, scope).is_guess:
        callees = [] if name in inference.own_names or len(callees) > 1 else callees
    return min(callees, key=_title) if callees and all(each.is_vllms for each in callees) else None


def _owner_of(found: Definition) -> str:
    """Its class, or else its module."""
    scope = found.scope or found
    while scope.scope and not scope.is_class:
        scope = scope.scope
    return scope.name


def _title(found: Definition) -> str:
    return f"{_owner_of(found)}.{found.name}"


def _annotations(method: Definition) -> list[str]:
    node = method.node
    return [ast.unparse(each) for each in (node.args, node.returns) if each] if isinstance(node, FUNCTIONS) else []


def _constants_in(node: ast.AST) -> str:
    return "".join(str(each.value) for each in ast.walk(node) if isinstance(each, ast.Constant))


def _declarations(found: Definition, inference: Inference) -> dict[str, str]:
    return {name: ast.unparse(node).partition(": ")[2] for name, node in fields_of(found, inference).items()}
