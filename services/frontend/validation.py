"""Checks a body against vLLM's own schema, at a cost that grows no faster than the body."""

import functools
from collections.abc import Callable
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema

_SCALARS = ("int", "float", "str", "bool", "any")
_NOT_SCHEMAS = ("metadata", "serialization", "default", "expected")
_MOST_ERRORS = 1000


@functools.cache
def validator(model: Any) -> Callable[[Any], Any]:
    """Pydantic would try every branch of every union on every item of a list, and keep each error."""
    check = SchemaValidator(_frugal(TypeAdapter(model).core_schema), _use_prebuilt=False)

    def validate(fields: Any) -> Any:
        if fields is None:
            raise RequestValidationError(
                [{"type": "missing", "loc": ("body",), "msg": "Field required", "input": None}]
            )
        try:
            return check.validate_python(fields, from_attributes=True)
        except ValidationError as error:
            too_many = [{"type": "too_many_errors", "loc": (), "msg": f"the body has {error.error_count()} errors"}]
            errors: list[Any] = too_many if error.error_count() > _MOST_ERRORS else error.errors(include_url=False)
            raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in errors]) from None
        except (AttributeError, LookupError) as error:  # vLLM's own checks take the types of fields for granted
            raise ValueError(f"a field has the wrong type: {error}") from None

    return validate


def _frugal(schema: Any) -> Any:
    """Returns a copy of the schema in which each collection stops at its first bad item."""
    if isinstance(schema, list | tuple):
        return type(schema)(map(_frugal, schema))
    if not isinstance(schema, dict):
        return schema
    is_schema = isinstance(schema.get("type"), str)  # otherwise it maps the names of fields
    copy = {name: part if is_schema and name in _NOT_SCHEMAS else _frugal(part) for name, part in schema.items()}
    if is_schema and copy["type"] in ("list", "set", "dict"):
        copy["fail_fast"] = True
        for name in copy.keys() & {"items_schema", "values_schema"}:
            if copy[name]["type"] not in _SCALARS:
                copy[name] = core_schema.no_info_before_validator_function(_let_others_run, copy[name])
    if is_schema and copy["type"] == "default" and copy.get("default") in ([], {}):
        copy["default_factory"] = type(copy.pop("default"))  # pydantic would make each one with `deepcopy`
    return copy


def _let_others_run(item: Any) -> Any:
    """Gives other threads a chance to take the GIL, which pydantic's compiled code never does."""
    return item
