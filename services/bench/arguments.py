"""Checked numbers for command lines."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def _checked(kind: type[Number], holds: Callable[[Number], bool], expected: str) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive_int = _checked(int, lambda value: value > 0, "a whole number above 0")
natural_int = _checked(int, lambda value: value >= 0, "a whole number, 0 or more")
positive_float = _checked(float, lambda value: 0 < value < math.inf, "a number above 0")
share = _checked(float, lambda value: 0 < value <= 1, "a share above 0 and at most 1")
