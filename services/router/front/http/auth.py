"""API keys."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from baton.common.errors import RequestError, StartError
from baton.common.settings import RouterSettings
from baton.router.front.http.key_file import NamedKey, listed, parse_keys, read_key_file
from baton.router.request.caller import Caller
from baton.scheduling.shares import Tenant

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0
_ANYONE = "anyone"


def _digest(key: bytes) -> str:
    return hashlib.sha256(key.strip()).hexdigest()[:32]


class Keys:
    """Compares digests, so the time that a comparison takes tells nothing of a key."""

    def __init__(self, settings: RouterSettings) -> None:
        self.on_change: Callable[[], object] = lambda: None  # called once a reread has changed `callers`
        self.problem: str | None = None  # why the file, as it is now, does not load
        self._is_open = not settings.needs_keys
        self._has_no_key = self._is_open and not settings.admin_key
        fixed = [_unnamed(key, f"api-key-{number}") for number, key in enumerate(settings.api_key, 1)]
        if settings.admin_key:
            fixed.append(_unnamed(settings.admin_key, "admin-key", is_admin=True))
        self._callers = self._by_name = self._fixed = {caller.name: caller for caller in fixed}
        self._path = Path(settings.keys).expanduser() if settings.keys else None
        if self._path:
            self._text = read_key_file(self._path)
            self._take(parse_keys(self._text, self._path))

    @property
    def callers(self) -> set[Caller]:
        """Every caller that has a key."""
        return set(self._callers.values())

    def find(self, headers: Mapping[bytes, bytes]) -> Caller | None:
        """Tries the key in both headers: an SDK may fill one with a placeholder, and a proxy may use one for itself."""
        authorization, api_key = headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")
        for key in (_bearer(authorization), api_key, authorization, _bearer(api_key)):
            if key and (caller := self._callers.get(_digest(key))):
                return caller
        if not self._is_open:
            return None
        return self._anyone(_digest(_bearer(authorization) or api_key))

    def named(self, name: str, credential: str) -> Caller | None:
        """Returns a caller that has left work here, with its present limits, for as long as it has a key."""
        if name == _ANYONE:
            return self._anyone(credential) if self._is_open else None
        return self._by_name.get(name)

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        if caller := self.find(headers):
            return caller
        raise RequestError(401, "the API key is missing or wrong")

    async def keep_rereading(self) -> None:
        while self._path:
            await asyncio.sleep(_REREAD_SECONDS)
            try:
                text = await asyncio.to_thread(read_key_file, self._path)
                if text != self._text:
                    await asyncio.sleep(_REREAD_SECONDS / 10)  # the first half of a file may well be a valid one
                    if text != await asyncio.to_thread(read_key_file, self._path):
                        continue
                    self._take(await asyncio.to_thread(parse_keys, text, self._path))
                    self._text = text
                    logger.info("Read the new --keys")
                    self.on_change()
                self.problem = None
            except StartError as error:
                if str(error) != self.problem:
                    logger.error("Keeping the old keys: %s", error)
                self.problem = str(error)

    def _take(self, entries: list[NamedKey]) -> None:
        teams = map(_team, entries)
        self._callers = self._fixed | {digest: team for team in teams for digest in team.key_digests}
        self._by_name = {caller.name: caller for caller in self._callers.values()}

    def _anyone(self, credential: str) -> Caller:
        return Caller(_ANYONE, credential, Tenant(credential), is_admin=self._has_no_key)


def _bearer(value: bytes) -> bytes:
    match value.split(maxsplit=1):
        case [scheme, key] if scheme.lower() == b"bearer":
            return key
    return b""


def _unnamed(key: str, label: str, *, is_admin: bool = False) -> Caller:
    digest = _digest(key.encode())
    return Caller(digest, digest, Tenant(digest), label, is_admin=is_admin, sees_all=is_admin, cache=digest)


def _team(entry: NamedKey) -> Caller:
    name = f"team-{_digest(entry.name.encode())}"  # no key has this as its digest
    return Caller(
        name,
        name,
        Tenant(f"key {entry.name}", entry.weight),
        entry.name,
        is_admin=entry.admin,
        sees_all=entry.admin,
        models=None if entry.models is None else frozenset(listed(entry.models)),
        cache=name if entry.share_cache is None else f"shared {entry.share_cache}",
        key_digests=tuple(_digest(key.encode()) for key in listed(entry.key)),
        tokens_per_minute=entry.tokens_per_minute,
        requests_per_minute=entry.requests_per_minute,
        concurrent_requests=entry.concurrent_requests,
        service_tier=entry.service_tier,
    )
