"""`make check-vllm` on small releases: it finds each kind of break, and nothing where Baton would still work."""

import pytest

from scripts.check_vllm.findings import Comparison

VLLM = {
    "vllm.__init__": "from .core import *",
    "vllm.core": """
from vllm.specs import Spec

def free(blocks, urgent=False): ...

class Scheduler:
    def __init__(self, config, log_stats=False):
        self.specs: dict[str, "Spec"] = {}
        self.publisher = None

    def clip(self, spec: Spec, tokens: int) -> int: ...

    def schedule(self):
        self.clip(None, 1)
""",
    "vllm.specs": """
class Spec:
    block_size: int

class MambaSpec(Spec):
    mode: str

class Unrelated:
    def __init__(self):
        self.mode = self.block_size = self.offset = self._sizes = 0
""",
}
BATON = """
from typing import Any
import torch
from vllm import Scheduler, free
from vllm.specs import MambaSpec

class Ours(Scheduler):
    def __init__(self, config: Any, log_stats: bool) -> None:
        super().__init__(config, log_stats)
        self.publisher = self._sizes = []

    def clip(self, spec: Any, tokens: int) -> int:
        return spec.block_size

    def choose(self, generator: torch.Generator, other: Any) -> None:
        free([generator.offset, other._sizes], urgent=True)
        patch(self, "schedule", print)
        for spec in list(self.specs.values()):
            if isinstance(spec, MambaSpec):
                print(spec.mode)
"""


def breaks(old, new):
    other = {name: text.replace(old, new) for name, text in VLLM.items()}
    assert other != VLLM
    return {each.text for each in Comparison({"baton.ours": BATON}, VLLM, other).findings() if each.breaks}


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("    mode: str", "    kind: str", "mode is gone from MambaSpec"),
        ("    block_size: int", "    size: int", "block_size is gone from Spec"),
        ("self.publisher", "self.events", "publisher is gone from Scheduler"),
        ("def schedule", "def step", "schedule is gone from Scheduler"),
        ("def free", "def release", "vllm.free is gone"),
        ("clip", "cut", "Scheduler.clip is gone, and may now be cut"),
        ("self.clip(None, 1)", "pass", "Scheduler.clip is no longer called"),
        ("tokens: int)", "tokens: int, limit=0)", "Scheduler.clip now takes limit"),
        ("urgent=False", "first=False", "vllm.core.free now takes first, and no longer takes urgent"),
        ("urgent=False", "pool, urgent=False", "vllm.core.free now takes pool"),
        (
            "config, log_stats=False",
            "log_stats=False, config=None",
            "Scheduler.__init__ takes its arguments in another order",
        ),
        ("log_stats=", "stats=", "Scheduler.__init__ now takes stats, and no longer takes log_stats"),
        (
            "    def schedule",
            "    def choose(self): ...\n    def schedule",
            "Scheduler.choose is new, and Baton's own method of that name would replace it",
        ),
    ],
)
def test_a_break_is_found_and_nothing_beside_it(old, new, finding):
    assert breaks(old, new) == {finding}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.mode = self.block_size = self.offset = self._sizes = 0", "pass"),
        ("urgent=False", "urgent=False, pool=None"),
        ("free(blocks", "free(pages"),
        ("class MambaSpec(Spec):\n    mode: str", "class State(Spec):\n    mode: str\nclass MambaSpec(State): ..."),
    ],
)
def test_a_change_that_baton_survives_is_no_break(old, new):
    assert breaks(old, new) == set()
