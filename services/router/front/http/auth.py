"""API keys."""

import hashlib
from collections.abc import Mapping

from baton.common.errors import RequestError
from baton.common.settings import RouterSettings
from baton.router.request.request import Caller


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


class Keys:
    """Compares digests, so the time that a comparison takes tells nothing of a key."""

    def __init__(self, settings: RouterSettings) -> None:
        self._api = {_digest(key.encode()) for key in settings.api_key}
        self._admin = _digest(settings.admin_key.encode()) if settings.admin_key else None

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        key = bearer if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        credential = _digest(key.strip())
        if credential == self._admin:
            return Caller(credential, credential, is_admin=True, sees_all=True)
        if self._api and credential not in self._api:
            raise RequestError(401, "the API key is missing or wrong")
        return Caller(credential if self._api else "anyone", credential, is_admin=self._admin is None)
