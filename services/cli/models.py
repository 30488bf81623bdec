"""A model of `baton up`: its flags, and how many workers of each role are asked for."""

import argparse
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.cli.flags import flags_of, join_role_flags, name_and_flags, number, worker_flags
from baton.common.environment import variable_name
from baton.common.errors import StartError
from baton.common.model_names import names_in_flags
from baton.common.parallel_flags import ParallelFlags
from baton.common.settings import ROLES, Role, RouterSettings, WorkerSettings

_SHORT_FLAGS = {"--quantization": "-q"}
OF_THE_ROUTER = {
    *(set(flags_of(RouterSettings)) - set(flags_of(WorkerSettings))),
    *("--middleware", "--allowed-origins", "--allowed-methods", "--allowed-headers", "--allow-credentials"),
    *("--disable-fastapi-docs", "--enable-offline-docs"),
}


@dataclass(frozen=True)
class Model:
    name: str
    flags: Sequence[str]
    role_flags: Mapping[Role, Sequence[str]]
    counts: Mapping[Role, int | None]
    is_first: bool = False  # vLLM's flags in BATON_* variables are for this one alone
    lineage: str = ""  # the name that `baton up` was given, which `baton update` does not change
    rollout: str | None = None

    @classmethod
    def of(cls, name: str, flags: Sequence[str], args: argparse.Namespace, *, is_first: bool) -> "Model":
        role_flags = {role: getattr(args, f"{role}_args") for role in ROLES}
        return cls(name, flags, role_flags, {role: getattr(args, role) for role in ROLES}, is_first, name)

    def option(self, flag: str, role: Role | None = None) -> str | None:
        flags = [*self.flags, *(self.role_flags[role] if role else ())]
        value = flag_value(flags, flag, _SHORT_FLAGS.get(flag, flag))
        return value or (os.environ.get(variable_name(flag)) if self.is_first else None)

    @property
    def hub_options(self) -> list[str | None]:
        return [self.option(flag) for flag in ("--revision", "--hf-token", "--download-dir")]

    def dtype(self, role: Role) -> str | None:
        """The --dtype that was given, or None if the engine is to choose."""
        dtype = self.option("--dtype", role=role)
        return None if dtype == "auto" else dtype

    def ranks(self, role: Role) -> int:
        """How many devices one worker needs, or one group with --data-parallel-size."""
        given = self._parallel_flags(role)
        if (given.text("--nnodes") or "1") != "1":
            raise StartError(f"`baton up` runs on one node: with --nnodes, run `baton {role}` on each node")
        if given.text("--data-parallel-size-local") not in (None, str(given.workers)):
            raise StartError(f"`baton up` runs all ranks: with --data-parallel-size-local, run `baton {role}`")
        return given.devices

    def group_size(self, role: Role) -> int:
        return self._parallel_flags(role).workers

    def _parallel_flags(self, role: Role) -> ParallelFlags:
        return ParallelFlags([*self.flags, *self.role_flags[role]], reads_variables=self.is_first)


def served_names(model: Model) -> Sequence[str]:
    return names_in_flags(model.name, model.flags).model


def flag_value(flags: Sequence[str], *spellings: str) -> str | None:
    """A missing value is left for vLLM to report. argparse would exit, and so end a running `baton up`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*{*spellings, "--" + spellings[0][2:].replace("-", "_")}, dest="it", nargs="?")
    value: str | None = parser.parse_known_args(flags)[0].it
    return value


def add_count_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    for role in ROLES:
        parser.add_argument(
            f"--{role}", type=number(int, 0, 256), help=f"number of {role} workers (default: {default})"
        )


def add_role_arguments(parser: argparse.ArgumentParser) -> None:
    add_count_arguments(parser, "1, or enough to use every GPU")
    for role in ROLES:
        text = f"flags for the {role} workers alone"
        parser.add_argument(f"--{role}-args", type=worker_flags, default=[], metavar='"FLAGS"', help=text)


def added_model(text: str) -> Model:
    """`NAME [FLAGS]`, with one generation worker unless the flags say otherwise."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_role_arguments(parser)
    parser.set_defaults(context=0, generation=1)
    with name_and_flags(text) as (name, flags):
        args, flags = parser.parse_known_args(join_role_flags(flags))
        for flag in OF_THE_ROUTER.intersection(flag.partition("=")[0].replace("_", "-") for flag in flags):
            raise ValueError(f"{flag} is for the whole router, so give it outside --add-model")
    return Model.of(name, worker_flags(shlex.join(flags)), args, is_first=False)
