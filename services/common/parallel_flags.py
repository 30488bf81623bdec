"""vLLM's flags for parallelism, read long before vLLM has loaded."""

import argparse
import math
from collections.abc import Sequence
from typing import NoReturn

from baton.common.environment import flags_from_environment, whole_number
from baton.common.errors import StartError

_SIZES = {
    "--data-parallel-size": "-dp",
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--prefill-context-parallel-size": "-pcp",
}
_SHORT_FORMS = {
    **_SIZES,
    "--nnodes": "-n",
    "--node-rank": "-r",
    "--master-addr": "--master-addr",
    "--data-parallel-size-local": "-dpl",
    "--data-parallel-start-rank": "-dpr",
    "--data-parallel-address": "-dpa",
    "--data-parallel-rpc-port": "-dpp",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse would exit, and so end a running `baton up`."""
        raise StartError(message)


class ParallelFlags:
    """A missing value is left for vLLM to report."""

    def __init__(self, flags: Sequence[str], *, reads_variables: bool = True) -> None:
        parser = _Parser(add_help=False, allow_abbrev=False)
        for flag, short in _SHORT_FORMS.items():
            parser.add_argument(*dict.fromkeys((flag, "--" + flag[2:].replace("-", "_"), short)), dest=flag, nargs="?")
        parser.add_argument("--headless", action="store_true")
        self._given = parser.parse_known_args([*(flags_from_environment(parser) if reads_variables else ()), *flags])[0]
        self.is_headless: bool = self._given.headless

    @property
    def devices(self) -> int:
        """How many one worker needs, or one group with --data-parallel-size."""
        return math.prod(self.number(flag, 1, 1) for flag in _SIZES)

    @property
    def workers(self) -> int:
        """One for each data-parallel rank."""
        return self.number("--data-parallel-size", 1, 1)

    def text(self, flag: str) -> str | None:
        value: str | None = getattr(self._given, flag)
        return value

    def number(self, flag: str, default: int, least: int, most: int | None = None) -> int:
        return whole_number(flag, self.text(flag) or str(default), least, most)
