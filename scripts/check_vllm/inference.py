"""Finds whose attribute each one in Baton's files is, from the annotations and assignments of Baton and of vLLM.

A type checker cannot, since Baton takes most of vLLM's objects as `Any`. The types here are rough: an expression has a
set of classes, modules and functions, and a class, its instances and a container of them all count as that class.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from scripts.check_vllm.release import FUNCTIONS, Definition, Release, nodes_in, without_quotes

UNKNOWN = Definition("Any", ast.Constant(...))
Types = set[Definition]  # empty for what is neither Baton's nor vLLM's

_BUILTIN_MEMBERS = {name for kind in (dict, list, set, str, bytes, int) for name in dir(kind)}
# A member's name that more modules than this define says nothing about its class.
_MOST_MODULES_BY_NAME = 4


class Owners(NamedTuple):
    types: Types
    is_guess: bool  # from the attribute's name alone


class Inference:
    def __init__(self, release: Release, own_names: Container[str]) -> None:
        """`own_names` are the members of Baton's classes and messages."""
        self.release = release
        self.own_names = own_names
        self.classes_in_use: Types = set()  # vLLM's, that some expression of Baton's has
        self._types: dict[ast.AST, Types] = {}
        self._ancestries: dict[Definition, list[Definition]] = {}
        self._in_use_by_member: defaultdict[str, Types] = defaultdict(set)

    def learn_classes_in_use(self, scopes: Iterable[Definition]) -> None:
        """Each class that is found explains attributes of unknown objects, which may lead to more classes."""
        nodes = ((node, scope) for scope in scopes for node in nodes_in(scope.node))
        expressions = [(node, scope) for node, scope in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Call)]
        while True:
            self._types.clear()
            found = {each for node, scope in expressions for each in self.of(node, scope)}
            if not (new := {each for each in found if each.is_class and each.is_vllms} - self.classes_in_use):
                return
            self.classes_in_use |= new
            for each in new:
                for member in {name for owner in self.ancestry(each) for name in owner.members}:
                    self._in_use_by_member[member].add(each)

    def of(self, node: ast.AST, scope: Definition) -> Types:
        if node not in self._types:
            self._types[node] = set()  # for an expression that depends on itself
            self._types[node] = self._infer(node, scope)
        return self._types[node]

    def of_definitions(self, found: Iterable[Definition]) -> Types:
        return {each for definition in found for each in self._of_definition(definition)}

    def owners(self, attribute: ast.Attribute, scope: Definition) -> Owners:
        receivers = self.of(attribute.value, scope)
        if typed := {each for each in receivers if self.member(each, attribute.attr)}:
            return Owners(typed, is_guess=False)
        # An object of vLLM's may be of a subclass of what its annotation says.
        may_be_vllms = not scope.is_vllms and any(each is UNKNOWN or each.is_vllms for each in receivers)
        return Owners(self.classes_with(attribute.attr) if may_be_vllms else set(), is_guess=True)

    def classes_with(self, member: str) -> Types:
        if member in _BUILTIN_MEMBERS:
            return set()
        if in_use := self._in_use_by_member.get(member):
            return in_use
        modules = () if member in self.own_names else self.release.modules_by_member.get(member, ())
        if len(modules) > _MOST_MODULES_BY_NAME:
            return set()
        defined = (each for name in modules for each in inner_scopes(self.release.module(name)))
        return {each for each in defined if each.is_class and member in each.members}

    def member(self, owner: Definition, name: str) -> list[Definition]:
        """Its definitions in a module, or in a class and then in its ancestors."""
        if isinstance(owner.node, ast.Module):
            return self.release.find(owner.name, name)
        return [found for each in self.ancestry(owner) for found in each.members.get(name, ())]

    def ancestry(self, found: Definition) -> list[Definition]:
        if not (isinstance(found.node, ast.ClassDef) and found.scope):
            return []
        if found not in self._ancestries:
            bases = (base.value if isinstance(base, ast.Subscript) else base for base in found.node.bases)
            parents = [each for base in bases for each in self.of(base, found.scope) if each is not found]
            self._ancestries[found] = [found, *(each for parent in parents for each in self.ancestry(parent))]
        return self._ancestries[found]

    def overridden(self, method: Definition) -> Definition | None:
        """The method of vLLM's that one of Baton's replaces."""
        found = self.member(method.scope, method.name) if method.scope and method.scope.is_class else ()
        return next((each for each in found if each.is_vllms and isinstance(each.node, FUNCTIONS)), None)

    def _infer(self, node: ast.AST, scope: Definition) -> Types:
        match node:
            case ast.Name(name):
                return self._of_name(name, scope)
            case ast.Attribute():
                return self._of_attribute(node, scope)
            case ast.Call(ast.Name("super")):
                return {each for own in self._of_name("self", scope) for each in self.ancestry(own)[1:]}
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
                return self._of_attribute(ast.Attribute(owner, name), scope)
            case ast.Call(ast.Attribute(ast.Name("inspect"), "getmodule"), [value]):
                return set(filter(None, (self.release.module(each.module) for each in self.of(value, scope))))
            case ast.Call(function, arguments) if _returns_its_argument(function):
                return {each for argument in arguments for each in self.of(argument, scope)}
            case ast.Call(function):
                return {each for callee in self.of(function, scope) for each in self._result(callee)}
            case ast.Subscript(ast.Name("Annotated"), ast.Tuple([value, *_])) | ast.DictComp(value=value):
                return self.of(value, scope)
            case ast.ListComp(value) | ast.SetComp(value) | ast.GeneratorExp(value) | ast.NamedExpr(value=value):
                return self.of(value, scope)
            case ast.IfExp(_, first, second):
                return self.of(first, scope) | self.of(second, scope)
            case ast.Subscript() | ast.BinOp() | ast.BoolOp() | ast.Tuple() | ast.List() | ast.Starred() | ast.Await():
                return {each for part in ast.iter_child_nodes(node) for each in self.of(part, scope)}
        return set()

    def _of_name(self, name: str, scope: Definition) -> Types:
        if name == "Any":
            return {UNKNOWN}
        for outer in _enclosing(scope):
            if name == "self" and outer.is_class:
                return {outer}
            if name != "self" and name in outer.names and (outer is scope or not outer.is_class):
                return self.of_definitions(outer.names[name])
        return set()

    def _of_attribute(self, node: ast.Attribute, scope: Definition) -> Types:
        receivers, owners = self.of(node.value, scope), self.owners(node, scope)
        if owners.types:
            return self.of_definitions(each for owner in owners.types for each in self.member(owner, node.attr))
        if node.attr in _BUILTIN_MEMBERS:  # such as a dict's `get` or `values`
            return receivers
        return {UNKNOWN} if any(each is UNKNOWN or each.is_vllms for each in receivers) else set()

    def _of_definition(self, found: Definition) -> Types:
        if found.scope is None:
            return {found}
        match node := found.node:
            case ast.FunctionDef() if any("property" in ast.unparse(each) for each in node.decorator_list):
                return self._result(found)
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                return {found}
            case ast.ImportFrom():
                source = self.release.source_of(found)
                return self.of_definitions(self.release.find(*source) if source else ())
            case ast.Import():
                names = [alias.name for alias in node.names if alias.asname == found.name] or [found.name]
                return set(filter(None, map(self.release.module, names)))
            case ast.arg():
                return self._of_parameter(node, found.scope)
        return self.of(node, found.scope)

    def _of_parameter(self, node: ast.arg, function: Definition) -> Types:
        """Where an override says `Any`, the method that it replaces may know better."""
        types = self._of_annotation(node.annotation, function)
        parent = self.overridden(function) if types == {UNKNOWN} and not function.is_vllms else None
        return (parent and self.of_definitions(parent.names.get(node.arg, ()))) or types

    def _result(self, callee: Definition) -> Types:
        return self._of_annotation(callee.node.returns, callee) if isinstance(callee.node, FUNCTIONS) else {callee}

    def _of_annotation(self, node: ast.expr | None, function: Definition) -> Types:
        if node is None or function.scope is None:
            return {UNKNOWN}
        if node not in self._types:
            self._types[node] = self.of(without_quotes(node), function.scope)
        return self._types[node]


def inner_scopes(scope: Definition | None) -> Iterator[Definition]:
    """The classes and functions that are defined directly in it."""
    for found in scope.names.values() if scope else ():
        yield from (each for each in found if each.is_class or isinstance(each.node, FUNCTIONS))


def _enclosing(scope: Definition | None) -> Iterator[Definition]:
    while scope:
        yield scope
        scope = scope.scope


def _returns_its_argument(function: ast.expr) -> bool:
    """Or its items, as `next`, `sorted` and `copy.copy` do."""
    name = function.id if isinstance(function, ast.Name) else ""
    return hasattr(builtins, name) or (isinstance(function, ast.Attribute) and ast.unparse(function.value) == "copy")
