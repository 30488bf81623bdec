"""Whether a call or an override still fits a function's parameters."""

import ast
from dataclasses import dataclass

from scripts.check_vllm.inference import Inference
from scripts.check_vllm.release import FUNCTIONS, Definition, statements_in


@dataclass(frozen=True)
class Signature:
    names: list[str]  # without `self`
    required: set[str]
    takes_more: bool = False  # by `*args` or `**kwargs`

    @classmethod
    def of(cls, callee: Definition, inference: Inference) -> "Signature | None":
        if isinstance(callee.node, FUNCTIONS):
            return cls._of_function(callee.node.args)
        if init := inference.member(callee, "__init__") if callee.is_class else None:
            return cls.of(init[0], inference)
        fields = fields_of(callee, inference)
        fields = {name: node for name, node in fields.items() if not _is_no_parameter(node)}
        return cls(list(fields), {name for name, node in fields.items() if not node.value}) if fields else None

    @classmethod
    def _of_function(cls, args: ast.arguments) -> "Signature":
        positional = [each.arg for each in (*args.posonlyargs, *args.args)]
        required = set(positional[: len(positional) - len(args.defaults)])
        required |= {each.arg for each, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if not default}
        names = [name for name in (*positional, *(each.arg for each in args.kwonlyargs)) if name not in ("self", "cls")]
        return cls(names, required.intersection(names), bool(args.vararg or args.kwarg))

    def change_to(self, new: "Signature") -> str:
        added = [name for name in new.names if name not in self.names]
        removed = [name for name in self.names if name not in new.names]
        needed = sorted(new.required.intersection(self.names) - self.required)
        changes = ("now takes", added), ("no longer takes", removed), ("now needs", needed)
        text = ", and ".join(f"{verb} {', '.join(names)}" for verb, names in changes if names)
        return text or ("" if self.names == new.names else "takes its arguments in another order")

    def breaks_call(self, new: "Signature", call: ast.Call) -> bool:
        """A parameter that has another name but the same place breaks no call by position."""
        by_position = sum(not isinstance(each, ast.Starred) for each in call.args)
        by_name = {each.arg for each in call.keywords if each.arg}
        has_moved = any(
            name in new.names and new.names.index(name) != place for place, name in enumerate(self.names[:by_position])
        )
        is_unknown = not new.takes_more and (by_position > len(new.names) or bool(by_name - set(new.names)))
        is_whole = by_position + len(by_name) == len(call.args) + len(call.keywords)
        is_missing = is_whole and bool(new.required - by_name - set(new.names[:by_position]))
        return has_moved or is_unknown or is_missing

    def can_replace(self, theirs: "Signature") -> bool:
        """As `baton.vllm_forms.patching` judges it at the start."""
        return self.names == (theirs.names[: len(self.names)] if self.takes_more else theirs.names)


def fields_of(found: Definition, inference: Inference) -> dict[str, ast.AnnAssign]:
    """A data class's, in their order."""
    nodes = (node for each in reversed(inference.ancestry(found)) for node in statements_in(each.node))
    return {ast.unparse(node.target): node for node in nodes if isinstance(node, ast.AnnAssign)}


def _is_no_parameter(field: ast.AnnAssign) -> bool:
    text = ast.unparse(field)
    return "ClassVar" in text or "init=False" in text
