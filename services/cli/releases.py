"""What `baton update` has made of each model of `baton up`, kept in the data folder."""

import argparse
import dataclasses
import logging
import secrets
import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec

from baton.cli.data_dir import naming_failures, write_private
from baton.cli.models import Model
from baton.common.errors import StartError

logger = logging.getLogger(__name__)

FILE_NAME = "updates.json"
_VERSION = 1
_OF_ONE_SOURCE = ("revision", "code-revision")


class Release(msgspec.Struct, frozen=True):
    source: str
    flags: tuple[str, ...] = ()  # those of every update so far, which follow the ones that `baton up` is given
    rollout: str | None = None

    def successor(self, source: str | None, flags: Sequence[str]) -> "Release":
        kept = self.flags if source in (None, self.source) else _without(self.flags, *_OF_ONE_SOURCE)
        return Release(source or self.source, (*kept, *flags), secrets.token_hex(4))

    def applied_to(self, given: Model) -> Model:
        """`given` is the model as it is on the command line. Its names stay."""
        flags = given.flags
        if self.source != given.name:
            flags = _without(flags, *_OF_ONE_SOURCE)
            if not given.option("--served-model-name"):
                flags = (*flags, f"--served-model-name={given.name}")
        return dataclasses.replace(given, name=self.source, flags=(*flags, *self.flags), rollout=self.rollout)


class History(msgspec.Struct, frozen=True):
    current: Release
    previous: Release | None = None
    canary: Release | None = None
    canary_percent: float = 0


class _File(msgspec.Struct):
    version: int
    models: dict[str, History] = {}  # by the name that `baton up` is given


class Releases:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._given: dict[str, Model] = {}
        try:
            with naming_failures(folder):
                text = self._path.read_bytes() if self._path.exists() else msgspec.json.encode(_File(_VERSION))
            stored = msgspec.json.decode(text, type=_File)
        except msgspec.DecodeError as error:
            raise StartError(f"cannot read {self._path}: {error}. Delete it to forget every update") from None
        if stored.version > _VERSION:
            raise StartError(f"a newer release of Baton wrote {self._path}; upgrade Baton, or give another --data-dir")
        self._histories = stored.models

    def take(self, given: Model) -> Model:
        """Returns a model of the command line as the updates have left it."""
        self._given[given.lineage] = given
        if (release := self.history(given.lineage).current).rollout:
            updated = shlex.join([release.source, *_without(release.flags, "hf-token")])
            logger.info("%s has been updated to %s, as %s says", given.name, updated, self._path)
        return self.model(given.lineage, release)

    def begin_again(self, given: Model) -> None:
        """A model that `baton scale` adds is served as it is given."""
        self._given[given.lineage] = given
        if given.lineage in self._histories:
            self.save(given.lineage, History(Release(given.lineage)))

    def model(self, lineage: str, release: Release) -> Model:
        return release.applied_to(self._given[lineage])

    def history(self, lineage: str) -> History:
        return self._histories.get(lineage) or History(Release(lineage))

    def save(self, lineage: str, history: History) -> None:
        histories = self._histories | {lineage: history}
        with naming_failures(self._path.parent):
            write_private(self._path, msgspec.json.encode(_File(_VERSION, histories)).decode())
        self._histories = histories


def _without(flags: Sequence[str], *names: str) -> tuple[str, ...]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(*{f"--{name}", f"--{name.replace('-', '_')}"}, nargs="?")
    return tuple(parser.parse_known_args(flags)[1])
