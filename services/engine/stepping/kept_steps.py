"""Keeps the steps that a calibration has timed, so that the next start of the same engine need not run them."""

import contextlib
import logging
import os
import secrets
from pathlib import Path

import msgspec

from baton.common.file_digests import digest_of
from baton.scheduling.fit import StepWork

logger = logging.getLogger(__name__)

Steps = list[tuple[StepWork, float]]  # each with its seconds

_FORMAT = "steps-v1"
# No key can name all that an engine's speed depends on. So each start times a probe, which may differ by this factor.
_TOLERANCE = 1.25


class _Record(msgspec.Struct):
    probe_seconds: float
    steps: Steps
    checksum: str


class KeptSteps:
    """A file that is missing, damaged or cannot be written only costs the time of a calibration."""

    def __init__(self, folder: str | None, key: object) -> None:
        self._file = Path(folder, f"{_FORMAT}-{digest_of(key)}.json") if folder else None

    def read(self, probe_seconds: float) -> Steps | None:
        """Returns None unless the engine is as fast as it was when they were timed."""
        if not self._file:
            return None
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            record = msgspec.json.decode(self._file.read_bytes(), type=_Record)
            is_whole = record.checksum == _checksum(record.probe_seconds, record.steps)
            if is_whole and record.probe_seconds / _TOLERANCE <= probe_seconds <= record.probe_seconds * _TOLERANCE:
                logger.debug("Calibrated from %s", self._file)
                return record.steps
        return None

    def write(self, probe_seconds: float, steps: Steps) -> None:
        if not self._file:
            return
        draft = self._file.with_suffix(f".{secrets.token_hex(8)}")  # workers that start together write the same file
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            try:
                draft.write_bytes(msgspec.json.encode(_Record(probe_seconds, steps, _checksum(probe_seconds, steps))))
                os.replace(draft, self._file)
            finally:
                draft.unlink(missing_ok=True)


def _checksum(probe_seconds: float, steps: Steps) -> str:
    return digest_of([probe_seconds, steps])
