"""API keys."""

import asyncio
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

from baton.common.errors import RequestError, StartError
from baton.common.settings import RouterSettings
from baton.router.front.http.key_file import NamedKey, listed, parse_keys, read_key_file
from baton.router.request.caller import Caller
from baton.scheduling.shares import Tenant

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


class Keys:
    """Compares digests, so the time that a comparison takes tells nothing of a key."""

    def __init__(self, settings: RouterSettings) -> None:
        self._is_open = not (settings.api_key or settings.keys)
        self._all_are_admins = not settings.admin_key
        self._fixed: dict[str, Caller] = {}
        for number, digest in enumerate((_digest(key.encode()) for key in settings.api_key), 1):
            self._fixed[digest] = Caller(digest, digest, Tenant(digest), f"api-key-{number}", self._all_are_admins)
        if settings.admin_key:
            digest = _digest(settings.admin_key.encode())
            self._fixed[digest] = Caller(digest, digest, Tenant(digest), "admin-key", is_admin=True, sees_all=True)
        self._callers = self._fixed
        self._path = Path(settings.keys).expanduser() if settings.keys else None
        self._text: bytes | None = None
        self._read()

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        key = bearer if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        credential = _digest(key.strip())
        if caller := self._callers.get(credential):
            return caller
        if not self._is_open:
            raise RequestError(401, "the API key is missing or wrong")
        return Caller("anyone", credential, Tenant(credential), is_admin=self._all_are_admins)

    async def keep_rereading(self) -> None:
        last_problem = ""
        while self._path:
            await asyncio.sleep(_REREAD_SECONDS)
            try:
                if await asyncio.to_thread(self._read):
                    logger.info("Read the new --keys")
                last_problem = ""
            except StartError as error:
                if str(error) != last_problem:
                    logger.error("Keeping the old keys: %s", error)
                last_problem = str(error)

    def _read(self) -> bool:
        if self._path is None or (text := read_key_file(self._path)) == self._text:
            return False
        self._text = text
        callers = [_caller(entry, key) for entry in parse_keys(text, self._path) for key in listed(entry.key)]
        self._callers = self._fixed | {caller.credential: caller for caller in callers}
        return True


def _caller(entry: NamedKey, key: str) -> Caller:
    digest, tenant = _digest(key.encode()), Tenant(f"key {entry.name}", entry.weight)
    models = None if entry.models is None else frozenset(listed(entry.models))
    return Caller(digest, digest, tenant, entry.name, entry.admin, entry.admin, entry.tokens_per_minute, models)
