"""Limits the media that a request can make the router fetch."""

import threading
from typing import Any

from vllm.connections import HTTPConnection
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from baton.vllm_forms.patching import override

# To vLLM an empty list allows every domain. No host has this name.
_NO_DOMAIN = "none; see --allowed-media-domains"


class _OfThisThread(threading.local):
    """Holds a connection for each thread, since a connection works on only one event loop."""

    def __init__(self) -> None:
        self.connection = HTTPConnection()


_of_this_thread = _OfThisThread()


class _ClosedMediaConnector(MediaConnector):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.connection = _of_this_thread.connection

    @override(MediaConnector)
    def _load_file_url(self, url_spec: Any, media_io: Any) -> Any:
        if self.allowed_local_media_path is None:  # vLLM would answer 500
            raise ValueError("local files are off; see --allowed-local-media-path")
        return super()._load_file_url(url_spec, media_io)


def close_media_access(arguments: Any) -> None:
    """Leaves only inline data, and what the operator has allowed."""
    arguments.allowed_media_domains = arguments.allowed_media_domains or [_NO_DOMAIN]
    MEDIA_CONNECTOR_REGISTRY.register("http")(_ClosedMediaConnector)
