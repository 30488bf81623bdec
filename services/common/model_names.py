"""What clients will call a model and its adapters, read from vLLM's flags long before vLLM has loaded."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from baton.common.environment import flags_from_environment


class ModelNames(NamedTuple):
    model: Sequence[str]
    adapters: Sequence[str]


def names_in_flags(model: str, flags: Sequence[str]) -> ModelNames:
    """A mistake in the flags gives fewer names. The engine reports it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--served-model-name", "--served_model_name", nargs="*")
    parser.add_argument("--lora-modules", "--lora_modules", nargs="*", default=[])
    given = parser.parse_known_args([*flags_from_environment(parser), *flags])[0]
    adapters = []
    for module in given.lora_modules:  # NAME=PATH, or JSON
        with contextlib.suppress(ValueError, KeyError):
            adapters.append(str(json.loads(module)["name"]) if module.startswith("{") else module.partition("=")[0])
    return ModelNames(given.served_model_name or [model], adapters)
