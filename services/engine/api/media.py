"""What a request may make the router fetch."""

from typing import Any

from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector

# To vLLM an empty list allows every domain. No host has this name.
_NO_DOMAIN = "none; see --allowed-media-domains"


class _ClosedMediaConnector(MediaConnector):
    def _load_file_url(self, url_spec: Any, media_io: Any) -> Any:
        if self.allowed_local_media_path is None:  # vLLM would answer 500
            raise ValueError("local files are off; see --allowed-local-media-path")
        return super()._load_file_url(url_spec, media_io)


def close_media_access(arguments: Any) -> None:
    """Leaves only inline data, and what the operator has allowed."""
    arguments.allowed_media_domains = arguments.allowed_media_domains or [_NO_DOMAIN]
    MEDIA_CONNECTOR_REGISTRY.register("http")(_ClosedMediaConnector)
